//! The type that products round their operands to.

/// Sums are in f32 either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    Bf16(Bf16Unit),
}

/// What multiplies bf16 numbers. One is only named once this processor is known to have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bf16Unit {
    /// The operands are rounded, and then multiplied in f32.
    None,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    /// Intel's tiles.
    #[cfg(target_arch = "x86_64")]
    Amx,
}

impl Bf16Unit {
    /// Every unit of this processor, the fastest last.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let units = crate::bf16::units();
        #[cfg(not(target_arch = "x86_64"))]
        let units = [None];
        [Self::None].into_iter().chain(units.into_iter().flatten())
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::None)
    }
}
