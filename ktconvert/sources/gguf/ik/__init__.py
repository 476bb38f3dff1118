"""The ggml types that ik_llama.cpp adds."""

from ktconvert.sources.gguf.ik import grids, linear, nonlinear, nonlinear_interleaved, trellis

LAYOUTS = {
    layout.type_id: layout
    for family in (linear, nonlinear, nonlinear_interleaved, trellis, grids)
    for layout in family.LAYOUTS
}

# These are for BitNet's ternary models, for old Arm kernels, or for activations.
UNREAD = {
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "I2_S",
    97: "Q8_0_X4",
    98: "Q8_1_X4",
    99: "Q8_2_X4",
    134: "IQ1_BN",
    135: "IQ2_BN",
    136: "Q8_K64",
    147: "Q8_K16",
    148: "Q8_K32",
    149: "Q8_KR8",
    150: "Q8_K128",
    335: "IQ2_BN_R4",
    397: "Q8_K_R16",  # Its codes are signed or not, depending on the CPU that wrote them.
}
