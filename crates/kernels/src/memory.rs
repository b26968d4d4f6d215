//! Large zeroed buffers, straight from the operating system, and each thread's scratch memory.

use std::cell::RefCell;

use anetrain_ir::{Error, Result};
use memmap2::{MmapMut, MmapRaw};

use crate::simd::LINE;

const HUGE_PAGE: usize = 2 << 20;

/// Floats that start at zero and take up memory only once they are touched.
pub struct Memory {
    map: MmapRaw,
    /// The bytes before the first float.
    skipped: usize,
}

impl Memory {
    /// `purpose` names the buffer in the error.
    pub fn new(floats: usize, purpose: &str) -> Result<Self> {
        let bytes = floats.saturating_mul(size_of::<f32>());
        let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 64 };
        let map = MmapMut::map_anon(bytes.saturating_add(alignment)).map_err(|error| {
            Error::Memory(format!(
                "cannot get {} MiB of memory for {purpose} ({error}); \
                 try a smaller batch, sequence or model",
                bytes.div_ceil(1 << 20)
            ))
        })?;
        let skipped = map.as_ptr().align_offset(alignment);
        // Products stride through memory, so small pages cost them TLB misses. A last, partly used
        // huge page would waste memory. The system may refuse.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, skipped, bytes / HUGE_PAGE * HUGE_PAGE);
        Ok(Self { skipped, map: map.into() })
    }

    /// The address of a float.
    #[inline]
    pub fn at(&self, offset: usize) -> *mut f32 {
        self.map.as_mut_ptr().wrapping_add(self.skipped).cast::<f32>().wrapping_add(offset)
    }
}

/// The most rows, columns and depth packed at once. Three such blocks share the caches.
pub const BLOCK: usize = 384;

/// The floats of one such block in any layout.
pub(crate) const PART: usize = (BLOCK + 32) * BLOCK;

/// This thread's room for three packed blocks, which follow one another.
pub fn scratch_blocks() -> [*mut f32; 3] {
    thread_local!(static SCRATCH: RefCell<Vec<f32>> = RefCell::new(vec![0.0; 3 * PART + LINE]));
    let scratch = SCRATCH.with_borrow_mut(Vec::as_mut_ptr);
    [0, 1, 2].map(|index| scratch.wrapping_add(scratch.align_offset(4 * LINE) + index * PART))
}
