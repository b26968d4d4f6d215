//! A program's weights in memory, and the threads that work on them.

use std::sync::Arc;

use anetrain_ir::{ParamId, Program, Result, Weights};
use anetrain_kernels::memory::Memory;
use anetrain_kernels::panels::{Strided, pack, unpack};
use anetrain_kernels::pool::Pool;
use anetrain_kernels::simd::{Isa, Simd, with_isa};
use anetrain_kernels::{Packed, Panels, Precision, TokenRows, Weight};

use crate::Cpu;
use crate::offsets::WeightOffsets;
use crate::ops::embedding;
use crate::schedule::view;

pub(crate) struct LoadedModel {
    pub(crate) program: Arc<Program>,
    pub(crate) isa: Isa,
    pub(crate) precision: Precision,
    pub(crate) pool: Pool,
    pub(crate) offsets: WeightOffsets,
    pub(crate) weights: Memory,
}

impl LoadedModel {
    pub(crate) fn load(cpu: &Cpu, program: &Program, source: &dyn Weights) -> Result<Self> {
        let Cpu { threads, isa, precision } = *cpu;
        let offsets = WeightOffsets::new(program, isa.layout());
        let weights = Memory::new(offsets.all, "the weights")?;
        let (program, pool) = (Arc::new(program.clone()), Pool::new(threads)?);
        let model = Self { program, isa, precision, pool, offsets, weights };
        for (id, _) in model.program.each_param() {
            // SAFETY: nothing else uses the parameter's span yet.
            with_isa!(isa, S => unsafe { model.load_param::<S>(id, source) })?;
        }
        model.place_token_rows();
        Ok(model)
    }

    unsafe fn load_param<S: Simd>(&self, id: ParamId, source: &dyn Weights) -> Result<()> {
        let (param, weight) = (self.program.param(id), self.weight(id));
        let ([all_rows, columns], mut done) = (weight.shape(), 0);
        let mut next_rows = |count: usize| {
            assert!(done + count <= all_rows, "{} was given too many rows", param.name);
            done += count;
            done - count..done
        };
        match weight {
            Weight::Floats(panels) => source.read_blocks(id, param.elements(), &mut |values| {
                self.write(values, panels.block::<S>(next_rows(values.len() / columns), 0..columns))
            }),
            Weight::Packed(packed) => source.read_words(id, param, &mut |words| {
                packed.write_rows::<S>(
                    next_rows(words.len() / param.storage.words(columns)).start,
                    words,
                )
            }),
        }
    }

    /// Copies any token rows into their tables, which are all that a forward pass reads. A packed
    /// table cannot hold them, and reads them where they lie.
    pub(crate) fn place_token_rows(&self) {
        for (table, rows) in self.program.tables_with_rows() {
            let Weight::Floats(table) = self.weight(table) else { continue };
            let (rows, ids) = (self.floats(rows), self.program.token_row_ids());
            // SAFETY: a verified program has a row for each id in both, and no pass is running.
            with_isa!(self.isa, S => unsafe { embedding::scatter::<S>(rows, ids, table) });
        }
    }

    pub(crate) fn weight(&self, id: ParamId) -> Weight {
        if !self.offsets.is_packed(id) {
            return Weight::Floats(self.floats(id));
        }
        let (program, data) = (&self.program, self.weights.at(self.offsets.span(id).start));
        let rows = program.tables_with_rows().find(|&(table, _)| table == id);
        let rows = rows
            .map(|(_, rows)| TokenRows { ids: program.token_row_ids(), values: self.floats(rows) });
        let param = program.param(id);
        let packed =
            Packed::new(data, param.ty.dims(0).into(), param.storage, self.isa.layout().lanes);
        Weight::Packed(packed.with_token_rows(rows))
    }

    /// A parameter that is not packed.
    pub(crate) fn floats(&self, param: ParamId) -> Panels {
        assert!(!self.offsets.is_packed(param), "only products and lookups read a packed weight");
        self.param_at(self.weights.at(self.offsets.span(param).start), param)
    }

    /// A tensor of a parameter's shape that starts at `data`.
    pub(crate) fn param_at(&self, data: *mut f32, param: ParamId) -> Panels {
        view(data, self.program.param(param).ty, 0, self.isa.layout())
    }

    /// Replaces a parameter in some buffer. A packed one takes the nearest values that it can hold.
    ///
    /// # Safety
    /// `to` is the parameter with this `id`, and `plain` has as many elements.
    pub(crate) unsafe fn write_param(&self, id: ParamId, plain: &[f32], to: Weight) {
        match to {
            Weight::Floats(panels) => self.write(plain, panels),
            Weight::Packed(packed) => {
                let storage = self.program.param(id).storage;
                let mut words = vec![0; storage.words(plain.len())];
                storage.pack(plain, &mut words);
                with_isa!(self.isa, S => packed.write_rows::<S>(0, &words));
            }
        }
    }

    unsafe fn write(&self, plain: &[f32], to: Panels) {
        let plain = Strided::row_major(plain.as_ptr().cast_mut(), to.columns);
        with_isa!(self.isa, S => {
            self.share_rows::<S>(to, |row, part| pack::<S>(plain.at(row, 0), part))
        });
    }

    /// # Safety
    /// `from` is one of this model's parameters in some buffer, and `plain` has as many elements.
    pub(crate) unsafe fn read_param(&self, from: Weight, plain: &mut [f32]) {
        let [rows, columns] = from.shape();
        let plain = Strided::row_major(plain.as_mut_ptr(), columns);
        with_isa!(self.isa, S => match from {
            Weight::Floats(from) => {
                self.share_rows::<S>(from, |row, part| unpack::<S>(part, plain.at(row, 0)))
            }
            Weight::Packed(_) => self.pool.split(rows, columns, |rows| {
                rows.for_each(|row| from.copy_row::<S>(row, plain.at(row, 0).data, 1))
            }),
        });
    }

    /// Calls `body` in parallel, with each first row and the part of `matrix` that begins there.
    fn share_rows<S: Simd>(&self, matrix: Panels, body: impl Fn(usize, Panels) + Sync) {
        self.pool.split(matrix.panels::<S>(), matrix.columns * S::LANES, |panels| {
            let rows = panels.start * S::LANES..matrix.rows.min(panels.end * S::LANES);
            body(rows.start, matrix.block::<S>(rows, 0..matrix.columns));
        });
    }
}
