// Assembler macros that stand in for the instructions of later processors, in plain AVX-512.
// They take 64-byte vectors, and need the compiler to leave registers 28 to 30 alone.
__asm__(
    ".macro vpdpbusd signed, unsigned, sums\n"
    "  vpsllw $8, \\unsigned, %zmm28; vpsrlw $8, %zmm28, %zmm28\n"
    "  vpsllw $8, \\signed, %zmm29; vpsraw $8, %zmm29, %zmm29\n"
    "  vpmaddwd %zmm28, %zmm29, %zmm30\n"
    "  vpsrlw $8, \\unsigned, %zmm28; vpsraw $8, \\signed, %zmm29\n"
    "  vpmaddwd %zmm28, %zmm29, %zmm28\n"
    "  vpaddd %zmm28, \\sums, \\sums; vpaddd %zmm30, \\sums, \\sums\n"
    ".endm\n"

    ".macro vpopcntd words, counts\n"
    "  vmovdqa32 \\words, %zmm28; vpxord \\counts, \\counts, \\counts\n"
    "  .rept 32\n"
    "    vpsrld $31, %zmm28, %zmm29; vpaddd %zmm29, \\counts, \\counts; vpslld $1, %zmm28, %zmm28\n"
    "  .endr\n"
    ".endm\n"

    ".macro vdpbf16ps left, right, sums\n"
    "  vpsrld $16, \\left, %zmm28; vpslld $16, %zmm28, %zmm28\n"
    "  vpsrld $16, \\right, %zmm29; vpslld $16, %zmm29, %zmm29\n"
    "  vfmadd231ps %zmm28, %zmm29, \\sums\n"
    "  vpslld $16, \\left, %zmm28; vpslld $16, \\right, %zmm29\n"
    "  vfmadd231ps %zmm28, %zmm29, \\sums\n"
    ".endm\n");
