//! The stages that take an IR function to a scaled graph.

use anetrain_ir::{Function, Op, Type, Value, passes};

use super::ports::{Geometry, Lowered, port_shape};
use super::rewrites::Rewrites;
use super::saved::Saved;
use super::scaled::Lowering;
use super::tiles::Tiling;
use super::walk::Walk;
use crate::constants::ConstantWeight;
use crate::graph::Shape;

/// A function, with the ports that its kernel has.
///
/// The operands are the inputs that are not constants, then `given`. The results are the `outputs`,
/// then `saves`. Each list ends with the remainder, if there is one.
#[derive(Clone)]
pub struct FunctionWork {
    pub function: Function,
    /// The value of each input, by index, that is to be compiled in.
    pub constants: Vec<Option<ConstantWeight>>,
    /// The indices of the function's outputs that anything reads.
    pub outputs: Vec<usize>,
    /// These name a value by its index among the function's inputs and then its outputs.
    pub given: Vec<Saved<usize>>,
    pub saves: Vec<Saved<usize>>,
    /// The tiles of attention, if their weights are among those. It overrides the rewrites'.
    pub tiling: Option<Tiling>,
    /// Whether the function [`is_residual`], and carries what rounding to fp16 takes from its sum.
    ///
    /// In a pretrained model, one layer adds thousands to a few channels of a few tokens, and a later
    /// one takes them away again. Without the remainder, each layer between would leave a rounding
    /// error of that size in what is left.
    pub has_remainder: bool,
}

/// Stage 1 leaves only the ops that have a form in fp16.
pub fn decompose(function: &Function) -> Function {
    passes::decompose(function, &|op| match op {
        Op::Fused { kind, .. } | Op::FusedGrad { kind, .. } => kind.activation().is_some(),
        _ => true,
    })
}

/// Whether a function's first result is its first input plus something.
pub fn is_residual(function: &Function) -> bool {
    let (input, result) = (function.inputs()[0], function.outputs()[0]);
    matches!(function.maker(result), Some(&Op::Add(a, b)) if a == input || b == input)
}

/// The value that a [`Saved`] names by this index.
pub fn port_value(function: &Function, index: usize) -> Value {
    let inputs = function.inputs();
    inputs.get(index).copied().unwrap_or_else(|| function.outputs()[index - inputs.len()])
}

impl FunctionWork {
    /// A kernel with the function's own ports.
    pub fn new(function: Function, constants: Vec<Option<ConstantWeight>>) -> Self {
        let (outputs, given, saves) = ((0..function.outputs().len()).collect(), vec![], vec![]);
        Self { function, constants, outputs, given, saves, tiling: None, has_remainder: false }
    }

    /// Stages 1 and 2. All that depends on the constants alone is worked out here. The result takes
    /// the other inputs, and then the constants that are returned with it.
    pub fn folded(&self) -> (Function, Vec<ConstantWeight>) {
        let (function, constants) = (decompose(&self.function), &self.constants);
        let is_constant = |input: Value| constants.get(input.index()).is_some_and(Option::is_some);
        let (folded, read) = passes::fold(&function, is_constant);
        let work_out = |value| ConstantWeight::of_value(&function, value, constants);
        (folded, read.into_iter().map(work_out).collect())
    }

    pub fn tiled(&self, rewrites: Rewrites) -> Rewrites {
        Rewrites { tiling: self.tiling.unwrap_or(rewrites.tiling), ..rewrites }
    }

    /// Stage 3 writes each op in fp16 ops, with the scales that keep every tensor in range.
    pub fn lower(&self, geometry: Geometry, rewrites: Rewrites) -> Lowered {
        let (function, constants) = self.folded();
        let in_values = |saved: &Saved<usize>| {
            saved.try_map(|index| Some(port_value(&function, index))).expect("each index maps")
        };
        let inputs = function.inputs().len() - constants.len();
        let operands = inputs + self.given.len() + usize::from(self.has_remainder);
        let mut walk = Walk::new(
            Lowering::new(geometry, self.tiled(rewrites), operands),
            &function,
            &constants,
        );
        for (index, saved) in self.given.iter().enumerate() {
            walk.take_saved(inputs + index, in_values(saved));
        }
        let remainder = self.has_remainder.then(|| walk.residual_sum(operands - 1));
        let outputs = self.outputs.iter().map(|&index| walk.value(function.outputs()[index]));
        let mut results: Vec<_> = outputs.collect();
        results.extend(self.saves.iter().map(|saved| walk.saved(in_values(saved))));
        results.iter().chain(&remainder).for_each(|result| walk.lowering.result(result));
        walk.lowering.finish()
    }

    /// The width of the first value that `saved` follows from.
    pub fn width_of(&self, saved: &Saved<usize>) -> usize {
        self.function.ty(port_value(&self.function, saved.of[0])).width()
    }

    /// Nothing is lowered for this, as the compiled-in weights may be gone.
    pub fn result_shapes(&self, geometry: Geometry) -> Vec<Shape> {
        let types: Vec<Type> = self.function.types_of(self.function.outputs());
        let outputs = self.outputs.iter().map(|&index| port_shape(types[index], geometry));
        let saves =
            self.saves.iter().map(|it| it.kind.shape_and_span(self.width_of(it), geometry).0);
        outputs
            .chain(saves)
            .chain(self.has_remainder.then(|| port_shape(types[0], geometry)))
            .collect()
    }
}
