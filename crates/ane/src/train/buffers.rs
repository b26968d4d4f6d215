//! The buffers of a workload. `plan` counts them and the trainer makes them, with the same code.

use anetrain_ir::{Result, Type, ValueId};

use super::schedule::EngineSchedule;
use crate::graph::Shape;
use crate::lower::port_shape;

/// Every buffer that passes between kernels.
pub struct Buffers<B> {
    /// By value of the schedule, for the activations. Those that never live at once share one.
    activations: Vec<Option<B>>,
    /// By kernel of the side lane: its results.
    pub weight_gradients: Vec<Vec<B>>,
    /// By shard of the vocabulary: the classifier's forward results.
    pub classified: Vec<Vec<B>>,
    /// By shard: a one for each of its rows that is padding.
    pub padding: Vec<B>,
    /// Zero but at each token's target, within one shard.
    pub targets: B,
    /// Each token's share of the probability, for one shard.
    pub shares: B,
    /// The hidden state's gradient is summed over the shards. The sum starts from these zeros, and
    /// goes back and forth between `partial_sum` and its own buffer.
    pub zeros: B,
    pub partial_sum: B,
    /// What rounding has taken from the hidden state. A residual block reads one and writes the other.
    pub remainders: [B; 2],
    /// The gradient of one shard's logits, if the classifier trains. There are two, so that the
    /// main lane can write one while the side lane reads the other.
    pub d_logits: Vec<B>,
}

impl<B: Clone> Buffers<B> {
    pub fn new(
        schedule: &EngineSchedule,
        mut make: impl FnMut(Shape) -> Result<B>,
    ) -> Result<Self> {
        let EngineSchedule { program, ir, geometry, vocabulary, main, side, classifier, .. } =
            schedule;
        let mut all =
            |shapes: &[Shape]| shapes.iter().map(|&shape| make(shape)).collect::<Result<Vec<B>>>();
        let wide = |width| port_shape(Type::Activation(width), *geometry);
        let (hidden, logits) = (wide(program.width()), wide(vocabulary.shard_rows));

        let placed = ir.place(|step| schedule.uses_side_lane(step));
        let shared = all(&placed.types.iter().map(|ty| wide(ty.width())).collect::<Vec<_>>())?;
        let (shards, classified) = (vocabulary.count(), main[classifier.forward].result_shapes());
        let weight_gradients: Result<_> = side.iter().map(|it| all(&it.result_shapes())).collect();
        Ok(Self {
            activations: placed.of_value.iter().map(|it| it.map(|it| shared[it].clone())).collect(),
            weight_gradients: weight_gradients?,
            classified: (0..shards).map(|_| all(&classified)).collect::<Result<_>>()?,
            padding: all(&vec![[1, vocabulary.shard_rows, 1, 1]; shards])?,
            d_logits: all(&[logits; 2][..if classifier.weight_grads.is_some() { 2 } else { 0 }])?,
            remainders: [make(hidden)?, make(hidden)?],
            zeros: make(hidden)?,
            partial_sum: make(hidden)?,
            targets: make(logits)?,
            shares: make([1, 1, 1, geometry.tokens()])?,
        })
    }

    /// The buffer of an activation.
    pub fn of(&self, value: ValueId) -> &B {
        self.activations[value].as_ref().expect("the value is an activation")
    }
}
