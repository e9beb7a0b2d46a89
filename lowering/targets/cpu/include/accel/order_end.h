// Ends what `order.h` began.
#undef O
#undef E
#undef K
#undef VALUES
#undef KEYS
#undef SIGN
#undef FLIP
#undef WORST_VALUE
#undef LAST_VALUE
#undef ORDER
#undef ELEMENT
#undef KEY
#undef LARGEST
#undef NAN_FIRST
