// One order of values, for `select.h`, `sort.h` and `cutoff.h`. It lasts until `order_end.h`.
// The includer names and describes it:
//
//     ORDER      the prefix of all that is defined here
//     ELEMENT    the type of the values, and KEY the integer type of the same size
//     LARGEST    whether the largest values are the best
//     NAN_FIRST  whether NaN is the best value or the worst; left undefined for integers
//
// Values become keys, in which -0.0 is 0.0 and all NaN are one. What that loses is the sign, so a
// candidate's tag carries the sign bit beside its position.
#include "functions.h"
#include "memory.h"

#define O(name) PASTE(ORDER, _##name)
#define E(name) PASTE(name##_, ELEMENT)
#define K(name) PASTE(name##_, KEY)
#define VALUES PASTE(v, ELEMENT)
#define KEYS PASTE(v, KEY)
#define SIGN ((KEY)((uint64_t)1 << (8 * sizeof(KEY) - 1)))
#define FLIP (LARGEST ? 0 : -1)

#ifdef NAN_FIRST
#define WORST_VALUE ((ELEMENT)(LARGEST ? -__builtin_inf() : __builtin_inf()))
#define LAST_VALUE (NAN_FIRST ? WORST_VALUE : (ELEMENT)__builtin_nan(""))
INLINE KEYS O(reflect)(KEYS raw) { return raw ^ (raw >> (8 * sizeof(KEY) - 1) & ~SIGN); }
INLINE KEYS O(keys)(VALUES v) {
    KEYS nan = K(splat)(NAN_FIRST ? ~SIGN : SIGN + 1);
    return K(blend)(v != v, nan, O(reflect)((KEYS)(v + 0)) ^ FLIP);
}
INLINE KEYS O(tags)(VALUES v, KEYS positions) { return positions | (KEYS)v & SIGN; }
INLINE VALUES O(bar)(KEYS keys) { return (VALUES)O(reflect)(keys ^ FLIP); }
INLINE VALUES O(values)(KEYS keys, KEYS tags) { return E(copysign)(O(bar)(keys), (VALUES)tags); }
#else
#define WORST_VALUE (SIGN ^ FLIP)
#define LAST_VALUE WORST_VALUE
INLINE KEYS O(keys)(VALUES v) { return v ^ FLIP; }
INLINE KEYS O(tags)(VALUES v, KEYS positions) { return positions; }
INLINE VALUES O(bar)(KEYS keys) { return keys ^ FLIP; }
INLINE VALUES O(values)(KEYS keys, KEYS tags) { return keys ^ FLIP; }
#endif
INLINE vi32 O(positions)(KEYS tags) { return convert(tags & ~SIGN, vi32); }

// `best` stays if the two tie, or if `v` is NaN.
INLINE VALUES O(better)(VALUES v, VALUES best) {
    return LARGEST ? E(larger)(v, best) : E(smaller)(v, best);
}

// The lanes that are not known to be worse than the bar. A NaN on either side passes.
INLINE unsigned O(passing)(VALUES v, VALUES bar) {
#if AVX512 && LANES == 16 && defined(NAN_FIRST)
    if (sizeof(ELEMENT) == 4)
        return __builtin_ia32_cmpps512_mask(
            *(vf32 *)&v, *(vf32 *)&bar, LARGEST ? 0x15 : 0x1a, -1, 4);
#endif
    return bits(convert(LARGEST ? v < bar : v > bar, vbool)) ^ ((1 << LANES) - 1);
}
