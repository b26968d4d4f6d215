//! Walks a row-major result together with the strided operands that it reads.

/// The strides of a row-major tensor.
pub(super) fn strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis] as isize;
    }
    strides
}

/// The strides that stretch a row-major tensor of `shape` to `rank` axes.
pub(super) fn broadcast_strides(shape: &[usize], rank: usize) -> Vec<isize> {
    let own =
        strides(shape).into_iter().zip(shape).map(|(step, &size)| step * isize::from(size > 1));
    std::iter::repeat_n(0, rank - shape.len()).chain(own).collect()
}

/// The result's axes, fastest first, each with its size and the strides of `N` operands.
/// Neighbouring axes are merged wherever every operand allows it, so runs are as long as can be.
pub(super) struct Walk<const N: usize> {
    pub axes: Vec<(usize, [isize; N])>,
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], strides: [Vec<isize>; N]) -> Self {
        let mut axes: Vec<(usize, [isize; N])> = Vec::new();
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size > 1) {
            let steps = std::array::from_fn(|operand| strides[operand][axis]);
            match axes.last_mut() {
                Some((inner, inner_steps))
                    if inner_steps.map(|step| step * *inner as isize) == steps =>
                {
                    *inner *= size;
                }
                _ => axes.push((size, steps)),
            }
        }
        if axes.is_empty() {
            axes.push((1, [1; N]));
        }
        Self { axes }
    }

    pub fn broadcast(shape: &[usize], operands: [&[usize]; N]) -> Self {
        Self::new(shape, operands.map(|operand| broadcast_strides(operand, shape.len())))
    }

    /// Each operand's stride within a run.
    pub fn steps(&self) -> [isize; N] {
        self.axes[0].1
    }

    /// Where each operand has the result's element number `at`.
    pub fn offsets(&self, mut at: usize) -> [isize; N] {
        let mut offsets = [0; N];
        for &(size, steps) in &self.axes {
            for operand in 0..N {
                offsets[operand] += (at % size) as isize * steps[operand];
            }
            at /= size;
        }
        offsets
    }

    /// Cuts `chunk`, which starts at the result's element `at`, into runs along the fastest axis.
    pub fn runs(
        &self,
        mut at: usize,
        mut chunk: &mut [f32],
        mut fill: impl FnMut([isize; N], &mut [f32]),
    ) {
        let size = self.axes[0].0;
        while !chunk.is_empty() {
            let (run, rest) = chunk.split_at_mut((size - at % size).min(chunk.len()));
            fill(self.offsets(at), run);
            (at, chunk) = (at + run.len(), rest);
        }
    }
}
