//! A program's weights in memory, and the threads that work on them.

use std::ops::Range;
use std::sync::Arc;

use anetrain_ir::{Param, ParamId, Program, Result, Type, Weights};

use crate::ops::embedding;
use crate::schedule::{floats, view};
use anetrain_kernels::Panels;
use anetrain_kernels::memory::Memory;
use anetrain_kernels::panels::{Strided, pack, unpack};
use anetrain_kernels::pool::Pool;
use anetrain_kernels::simd::{Isa, Simd, with_isa};

/// Where each parameter lies. Trained matrices come first, then trained vectors and token rows, so
/// that gradients and the optimizer's state can share the offsets, and the optimizer sees three flat ranges.
pub(crate) struct WeightOffsets {
    spans: Vec<Range<usize>>,
    /// Where each of the four groups ends, in floats.
    pub(crate) trained_matrices: usize,
    pub(crate) trained_vectors: usize,
    pub(crate) trained: usize,
    pub(crate) all: usize,
}

impl WeightOffsets {
    pub(crate) fn new(program: &Program, lanes: usize) -> Self {
        let mut spans = vec![0..0; program.params.len()];
        let mut end = 0;
        let mut place = |belongs: &dyn Fn(ParamId, &Param) -> bool| {
            for (id, param) in program.each_param().filter(|&(id, param)| belongs(id, param)) {
                spans[id.0] = end..end + floats(param.ty, 0, lanes);
                end = spans[id.0].end;
            }
            end
        };
        let is_rows = |id| program.table_of_rows(id).is_some();
        let trained_matrices =
            place(&|id, it| it.trainable && matches!(it.ty, Type::Matrix(..)) && !is_rows(id));
        let trained_vectors = place(&|_, it| it.trainable && matches!(it.ty, Type::Vector(_)));
        let trained = place(&|id, _| is_rows(id));
        let all = place(&|_, it| !it.trainable);
        Self { spans, trained_matrices, trained_vectors, trained, all }
    }

    pub(crate) fn span(&self, param: ParamId) -> Range<usize> {
        self.spans[param.0].clone()
    }
}

pub(crate) struct LoadedModel {
    pub(crate) program: Arc<Program>,
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
    pub(crate) offsets: WeightOffsets,
    pub(crate) weights: Memory,
}

impl LoadedModel {
    pub(crate) fn load(
        isa: Isa,
        threads: usize,
        program: &Program,
        source: &dyn Weights,
    ) -> Result<Self> {
        let offsets = WeightOffsets::new(program, isa.lanes());
        let weights = Memory::new(offsets.all, "the weights")?;
        let pool = Pool::new(threads)?;
        let model = Self { program: Arc::new(program.clone()), isa, pool, offsets, weights };
        for (id, param) in program.each_param() {
            let weight = model.weight(id);
            // SAFETY: a parameter's span holds at least its elements, and nothing else uses it yet.
            unsafe {
                source.read(id, std::slice::from_raw_parts_mut(weight.data, param.elements()))?;
                with_isa!(model.isa, S => pack_in_place::<S>(weight));
            }
        }
        model.place_token_rows();
        Ok(model)
    }

    /// Copies any token rows into their tables, which are all that a forward pass reads.
    pub(crate) fn place_token_rows(&self) {
        for (table, rows) in self.program.tables_with_rows() {
            let (table, rows) = (self.weight(table), self.weight(rows));
            let ids = self.program.token_row_ids();
            // SAFETY: a verified program has a row for each id in both, and no pass is running.
            with_isa!(self.isa, S => unsafe { embedding::scatter::<S>(rows, ids, table) });
        }
    }

    pub(crate) fn weight(&self, param: ParamId) -> Panels {
        self.param_in(self.weights.at(0), param)
    }

    /// A parameter's part of a buffer that has the weights' layout.
    pub(crate) fn param_in(&self, buffer: *mut f32, param: ParamId) -> Panels {
        let data = buffer.wrapping_add(self.offsets.span(param).start);
        view(data, self.program.param(param).ty, 0, self.isa.lanes())
    }

    /// # Safety
    /// `to` is one of this model's parameters in some buffer, and `plain` has as many elements.
    pub(crate) unsafe fn write(&self, plain: &[f32], to: Panels) {
        let plain = Strided::row_major(plain.as_ptr().cast_mut(), to.columns);
        with_isa!(self.isa, S => {
            self.share_rows::<S>(to, |row, part| pack::<S>(plain.at(row, 0), part))
        });
    }

    /// # Safety
    /// As for [`LoadedModel::write`].
    pub(crate) unsafe fn read(&self, from: Panels, plain: &mut [f32]) {
        let plain = Strided::row_major(plain.as_mut_ptr(), from.columns);
        with_isa!(self.isa, S => {
            self.share_rows::<S>(from, |row, part| unpack::<S>(part, plain.at(row, 0)))
        });
    }

    /// Calls `body` in parallel, with each first row and the part of `matrix` that begins there.
    fn share_rows<S: Simd>(&self, matrix: Panels, body: impl Fn(usize, Panels) + Sync) {
        self.pool.split(matrix.panels::<S>(), matrix.stride, |panels| {
            let rows = panels.start * S::LANES..matrix.rows.min(panels.end * S::LANES);
            body(rows.start, matrix.block::<S>(rows, 0..matrix.columns));
        });
    }
}

/// Turns row-major data into panels where it lies, so that loading needs no second copy. A panel
/// never starts before its rows did, so the last one goes first.
unsafe fn pack_in_place<S: Simd>(matrix: Panels) {
    let (columns, packed) = (matrix.columns, matrix.columns * S::LANES);
    let mut copy = vec![0.0; packed];
    for panel in (0..matrix.panels::<S>()).rev() {
        let rows = panel * S::LANES..matrix.rows.min((panel + 1) * S::LANES);
        matrix.data.add(panel * packed).copy_to(copy.as_mut_ptr(), rows.len() * columns);
        let plain = Strided::row_major(copy.as_mut_ptr(), columns);
        pack::<S>(plain, matrix.block::<S>(rows, 0..columns));
        matrix.vector::<S>(panel, columns).write_bytes(0, matrix.stride - packed);
    }
}
