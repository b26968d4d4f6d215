//! Large zeroed buffers, straight from the operating system.

use anetrain_ir::{Error, Result};
use memmap2::{MmapMut, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;

/// Floats that start at zero and take up memory only once they are touched.
pub(crate) struct Memory {
    map: MmapRaw,
    /// The bytes before the first float.
    skipped: usize,
}

impl Memory {
    /// `purpose` names the buffer in the error.
    pub(crate) fn new(floats: usize, purpose: &str) -> Result<Self> {
        let bytes = floats.saturating_mul(size_of::<f32>());
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 64 };
        let map = MmapMut::map_anon(bytes.saturating_add(alignment)).map_err(|error| {
            Error::Device(format!(
                "cannot get {} MiB of memory for {purpose} ({error}); \
                 try a smaller batch, sequence or model",
                bytes.div_ceil(1 << 20)
            ))
        })?;
        // Products stride through memory, so small pages cost them TLB misses. The system may refuse.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { skipped: map.as_ptr().align_offset(alignment), map: map.into() })
    }

    /// The address of a float.
    pub(crate) fn at(&self, offset: usize) -> *mut f32 {
        self.map.as_mut_ptr().wrapping_add(self.skipped).cast::<f32>().wrapping_add(offset)
    }
}
