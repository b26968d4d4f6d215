//! Scratch memory that all of a driver's programs and requests share.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anetrain_kernels::memory::Memory;

/// A buffer of this many floats goes back to the system when it is dropped. A few of each size, kept
/// for a wide model's weights and activations, would take gigabytes.
pub(crate) const LARGE: usize = 1 << 21;

/// Free buffers, in a stack for each power of two, so that the next one is likely still cached.
/// Pages that no tensor has reached are never touched, so rounding sizes up costs little.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<BTreeMap<usize, Vec<Vec<f32>>>>>);

impl Pool {
    /// A buffer of `length` floats that hold anything.
    pub fn take(&self, length: usize) -> Buffer {
        // If the system refuses, the allocator below does too, in the way of any other allocation.
        if let Some(Ok(memory)) = (length >= LARGE).then(|| Memory::new(length, "a tensor")) {
            return Buffer { floats: Vec::new(), mapped: Some(memory), length, home: None };
        }
        let capacity = length.next_power_of_two();
        let free = self.stacks().get_mut(&capacity).and_then(Vec::pop);
        let floats = free.unwrap_or_else(|| vec![0.0; capacity]);
        Buffer { floats, mapped: None, length, home: Some(self.clone()) }
    }

    /// Gives the free buffers back to the system. Those in use still return here.
    pub fn clear(&self) {
        self.stacks().clear();
    }

    fn stacks(&self) -> MutexGuard<'_, BTreeMap<usize, Vec<Vec<f32>>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Floats that go back to their pool when dropped.
pub(crate) struct Buffer {
    floats: Vec<f32>,
    /// In place of those, if it is large.
    mapped: Option<Memory>,
    length: usize,
    home: Option<Pool>,
}

impl From<Vec<f32>> for Buffer {
    fn from(floats: Vec<f32>) -> Self {
        Self { length: floats.len(), floats, mapped: None, home: None }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            let floats = std::mem::take(&mut self.floats);
            home.stacks().entry(floats.len()).or_default().push(floats);
        }
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &self.mapped {
            // SAFETY: it has this many floats, and only this buffer reaches them.
            Some(memory) => unsafe { std::slice::from_raw_parts(memory.at(0), self.length) },
            None => &self.floats[..self.length],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        match &self.mapped {
            // SAFETY: as above.
            Some(memory) => unsafe { std::slice::from_raw_parts_mut(memory.at(0), self.length) },
            None => &mut self.floats[..self.length],
        }
    }
}

/// A value's elements, row-major. A reshape or a contiguous slice shares its operand's buffer.
#[derive(Clone)]
pub(crate) struct Array {
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Array {
    pub fn part(&self, start: usize, length: usize) -> Self {
        let start = self.range.start + start;
        Self { buffer: self.buffer.clone(), range: start..start + length }
    }
}

impl From<Buffer> for Array {
    fn from(buffer: Buffer) -> Self {
        Self { range: 0..buffer.len(), buffer: Arc::new(buffer) }
    }
}

impl Deref for Array {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.buffer[self.range.clone()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_unless_the_pool_was_cleared() {
        let pool = Pool::default();
        let mut in_use = pool.take(8);
        in_use.fill(2.0);
        pool.take(8).fill(1.0);
        assert_eq!(*pool.take(7), [1.0; 7]);
        pool.clear();
        drop(in_use);
        let [returned, fresh] = [pool.take(8), pool.take(8)];
        assert_eq!([&*returned, &*fresh], [[2.0; 8], [0.0; 8]]);
    }
}
