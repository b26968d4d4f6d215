//! The rules as data. `R` numbers are those of the hardware page; the others are the language's.

use anetrain_chip::Chip;

/// How sure it is that the program fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// The reports conflict, or the outcome depends on the macOS version or on the values.
    Warning,
    /// The compiler refuses the program, or its numbers are wrong whatever the inputs.
    Error,
}

/// One thing that a program must not do.
#[derive(Debug, PartialEq, Eq)]
pub struct Rule {
    /// Such as `R11`, or `syntax`.
    pub id: &'static str,
    /// When it applies, and what then happens.
    pub condition: &'static str,
    /// Whose report it rests on.
    pub source: &'static str,
    /// What to do instead.
    pub remedy: &'static str,
    /// For M1 to M5. M6 has M5's (R58).
    severities: [Option<Severity>; 5],
}

impl Rule {
    /// How the rule counts on a chip, if it applies there.
    pub(crate) fn severity(&self, chip: Chip) -> Option<Severity> {
        self.severities[chip.min(Chip::M5) as usize]
    }

    /// Whether the compiler takes a program that breaks the rule, and its numbers are wrong.
    pub(crate) fn is_silent(&self) -> bool {
        [&R4, &R5, &R19, &R37, &R39, &R40, &R43].contains(&self)
    }
}

const E: Option<Severity> = Some(Severity::Error);
const W: Option<Severity> = Some(Severity::Warning);

macro_rules! rules {
    ($($name:ident $id:literal $severities:tt
        when $condition:literal source $source:literal remedy $remedy:literal)*) => {
        $(pub(crate) static $name: Rule = Rule {
            id: $id,
            condition: $condition,
            source: $source,
            remedy: $remedy,
            severities: $severities,
        };)*

        /// Every rule that a program's text can break. A rule whose cases differ in severity has
        /// one entry for each, under the same id. The tests require a case for each entry.
        pub static RULES: &[&Rule] = &[$(&$name),*];
    };
}

rules! {
    SYNTAX "syntax" [E, E, E, E, E]
    when "The text is outside MIL's grammar or past one of our limits"
    source "public programs that compiled"
    remedy "write each statement as `TYPE v = op(key = variable)[name = string(\"v\")];`"

    NAMES "name" [E, E, E, E, E]
    when "A variable is undefined, defined or returned twice, or named by a reserved word"
    source "pitsianis/AppleNeuralEngine.jl"
    remedy "define each variable once, before its uses, under a plain name such as `v12`"

    TYPES "type" [E, E, E, E, E]
    when "Operands do not fit their op, or a result is not declared as the op gives it"
    source "apple/coremltools"
    remedy "correct the declared type or the operands"

    ARGUMENTS "argument" [E, E, E, E, E]
    when "An argument is missing, unknown or repeated"
    source "public programs that compiled"
    remedy "pass each of the op's arguments once, even those that coremltools calls optional"

    UNKNOWN_OP "unknown-op" [E, E, E, E, E]
    when "An op has no record of working on the Neural Engine"
    source "0xCopy/ANE, pitsianis/AppleNeuralEngine.jl"
    remedy "check the spelling, or build it from the ops in docs/mil.md"

    HEADER "header" [E, E, E, E, E]
    when "The function is not `main`, or an op is newer than the opset"
    source "apple/coremltools"
    remedy "start with `program(1.3)` and `func main<ios18>`"

    FORM "form" [W, W, W, W, W]
    when "The text has a form that some compilers refused or that no working program has"
    source "electricapp/ane-bridge-rs, pitsianis/AppleNeuralEngine.jl"
    remedy "keep `buildInfo` on one line, write no comments, name every statement, and give each \
        literal a `const`"

    R1 "R1" [W, W, W, W, W]
    when "More than one weight file: macOS 27 refuses the bundle, while 15 and 26 take it"
    source "0xCopy/ANE, pitsianis/AppleNeuralEngine.jl"
    remedy "put every tensor in one file, or pass the weights as inputs"

    R2 "R2" [W, W, W, W, W]
    when "A `BLOBFILE` offset cannot be a record's: refused on macOS 15, wrong weights on 27"
    source "0xCopy/ANE"
    remedy "point at the tensor's 64-byte record: 64 for the first, and multiples of 64 after it"

    R4 "R4" [W, W, W, W, W]
    when "A port's rows are not a multiple of 64 bytes, so densely packed data is scrambled"
    source "0xCopy/ANE, pitsianis/AppleNeuralEngine.jl"
    remedy "pad each row of the surface to 64 bytes, or make fp16 widths a multiple of 32"

    R5 "R5" [W, W, W, W, W]
    when "Ports are not listed in order of name, which is the order in which surfaces bind"
    source "mechramc/Orion, 0xCopy/ANE"
    remedy "bind surfaces by sorted name, or name the ports in000, in001 and out000"

    R11 "R11" [E, E, E, E, E]
    when "An axis or a rank is past the chip's limit, and the compile fails"
    source "sbryngelson/ane-guide, 0xCopy/ANE"
    remedy "split the tensor so that every axis is at most 16384, and the rank at most 5"

    R11_PORT "R11" [W, W, W, W, W]
    when "A port has rank 5, whose layout the system reports with two axes swapped"
    source "0xCopy/ANE, tmc/apple"
    remedy "give the port rank 4, and `reshape` inside the program"

    R12 "R12" [E, E, E, W, W]
    when "A `matmul` contracts over more than 16384 elements; there is no record after M3"
    source "0xCopy/ANE, sbryngelson/ANEForge"
    remedy "split the contraction and add the parts"

    R13 "R13" [W, W, W, W, W]
    when "A `conv` has over 16384 input channels, which compiles for some shapes only"
    source "0xCopy/ANE"
    remedy "split the input channels and add the parts"

    R14 "R14" [W, W, W, W, W]
    when "A `matmul` contraction is not a multiple of 32; reports of zeros and refusals conflict"
    source "imperatormk/ane-train, True2456/qwen-ane, against 0xCopy/ANE"
    remedy "pad the contraction to a multiple of 32, and use `mul` for an outer product"

    R16 "R16" [W, W, W, W, W]
    when "A weight file reaches 4 GiB, which macOS 27 refuses"
    source "4rg0naut/silicon-ledger-public"
    remedy "split the program, and keep each request far below 2 GiB"

    R17 "R17" [E, E, E, E, E]
    when "`concat` lacks `axis` or `interleave`, and the compile fails"
    source "mechramc/Orion"
    remedy "pass `axis` and `interleave` as named constants, or return several outputs"

    R18 "R18" [E, E, E, E, E]
    when "`gelu` lacks `mode`, or `rsqrt`, `log` or `inverse` lacks `epsilon`"
    source "pitsianis/AppleNeuralEngine.jl, sbryngelson/ANEForge"
    remedy "pass the argument; for a reciprocal root, `pow` by -0.5 has the widest record"

    R19 "R19" [E, E, E, E, E]
    when "Fused attention has a constant mask, which the engine ignores without an error"
    source "maderix/ANE, mechramc/Orion, 0xCopy/ANE"
    remedy "pass the mask as an input, or write `matmul`, `add`, `softmax`, `matmul`"

    R20 "R20" [W, W, W, W, W]
    when "`reduce_mean`, which fails in some reports and works in others"
    source "christopherkarani/Espresso, against 0xCopy/ANE"
    remedy "use `reduce_sum`, then `mul`"

    R22 "R22" [E, W, W, W, W]
    when "A `conv` with a run-time weight has groups, or a batch, which crashes M1's compiler"
    source "sbryngelson/ane-guide, imperatormk/ane-train"
    remedy "use `matmul`"

    R22_LINEAR "R22" [W, W, W, W, W]
    when "A `linear` has a run-time weight, of which some variants are refused"
    source "0xCopy/ANE"
    remedy "use `matmul`"

    R23 "R23" [E, E, E, E, E]
    when "Arithmetic or an inner cast is not fp16, or a port is neither fp16 nor fp32"
    source "0xCopy/ANE, pitsianis/AppleNeuralEngine.jl"
    remedy "compute in fp16 and give the ports fp16, converting on the host"

    R23_PORT "R23" [W, W, None, None, None]
    when "A port is fp32, which is disputed on M1 and M2"
    source "maderix/ANE, against pitsianis/AppleNeuralEngine.jl"
    remedy "give the port fp16, and convert on the host"

    R24 "R24" [E, E, E, E, E]
    when "An op indexes, sorts, scans, draws random numbers or keeps state, or a size is dynamic"
    source "0xCopy/ANE, pitsianis/AppleNeuralEngine.jl"
    remedy "keep sizes static, and do look-ups, picks and sampling on the host"

    R24_TRIGONOMETRY "R24" [E, E, None, None, None]
    when "`sin` or `cos`, which the compiler refuses before M3"
    source "pitsianis/AppleNeuralEngine.jl"
    remedy "compute the table on the host and pass it as an input"

    R25 "R25" [E, E, E, E, E]
    when "An unused op has an fp16 constant or reduces to width 1, or a reduction is times zero"
    source "0xCopy/ANE, electricapp/ane-bridge-rs"
    remedy "remove dead code, and never multiply by a constant that rounds to zero"

    R25_OTHER "R25" [W, W, W, W, W]
    when "Any other op is unused; some such programs compile"
    source "0xCopy/ANE"
    remedy "remove dead code"

    R26 "R26" [W, W, W, W, W]
    when "One tensor is both operands of `matmul`, or `concat` joins two slices with one start: \
        refused or wrong on macOS 27"
    source "True2456/qwen-ane, pitsianis/AppleNeuralEngine.jl"
    remedy "pass the second operand as an input of its own"

    R27 "R27" [E, E, E, E, E]
    when "An input or a constant is returned as it is, and the compile fails or crashes"
    source "pitsianis/AppleNeuralEngine.jl, sbryngelson/ANEForge"
    remedy "return the result of a real op, such as `mul` by 1"

    R27_IDENTITY "R27" [W, W, W, W, W]
    when "An output is made by `identity`, which fails in some reports"
    source "pitsianis/AppleNeuralEngine.jl, against maderix/ANE"
    remedy "return the result of the op before it"

    R28 "R28" [None, None, None, None, W]
    when "A program has no `conv` or `matmul`, and one M5 refused to load such a program"
    source "electricapp/ane-bridge-rs, against mechramc/Orion"
    remedy "check at start-up that it loads"

    R29 "R29" [W, W, W, W, W]
    when "`softmax` runs over a size that is not a power of two, which one report saw refused"
    source "christopherkarani/Espresso, against maderix/ANE"
    remedy "pad the axis to a power of two where that is free"

    R30 "R30" [W, W, None, None, None]
    when "`layer_norm` has a gain or bias of 1024 or wider, and fails for some values"
    source "sbryngelson/ANEForge"
    remedy "build the norm from `reduce_sum`, `mul` and `pow`"

    R31 "R31" [W, W, W, W, W]
    when "A program has more ops than any that compiled; a chain of 2300 crashed the service"
    source "0xCopy/ANE"
    remedy "cut it into programs of a few hundred ops"

    R33 "R33" [E, E, E, E, E]
    when "`constexpr_affine_dequantize` has call arguments or `axis` 1"
    source "0xCopy/ANE"
    remedy "put its parameters in the square brackets, with `axis` 0"

    R33_SCALES "R33" [W, W, W, W, W]
    when "Compressed weights have a scale for each channel or block, which is disputed"
    source "True2456/qwen-ane, against 0xCopy/ANE"
    remedy "use one scale for the whole tensor"

    R37 "R37" [W, W, W, None, None]
    when "A slice starts past 0 on the last axis, or reverses it: magnitudes above 4094 become \
        infinity, and small values lose bits. M3 is disputed"
    source "sbryngelson/ane-guide, pitsianis/AppleNeuralEngine.jl"
    remedy "slice another axis or use separate inputs; else start at a multiple of 32"

    R39 "R39" [W, W, W, W, W]
    when "A constant is infinite, and infinity minus infinity or times zero may give 0"
    source "sbryngelson/ane-guide"
    remedy "use a finite value, such as -65504 in a mask"

    R40 "R40" [W, W, W, W, None]
    when "`sigmoid`, `silu`, `tanh` and `gelu` come from 33-point tables, up to 0.006 off"
    source "sbryngelson/ane-guide, shibukawa/hwnpu"
    remedy "where that matters, build the function from `exp`, as in x / (1 + exp(-x))"

    R43 "R43" [W, W, W, W, W]
    when "A constant scalar multiplies a constant-weight layer, whose weights absorb it and may \
        underflow"
    source "shibukawa/hwnpu, electricapp/ane-bridge-rs"
    remedy "pass the factor as an input"
}
