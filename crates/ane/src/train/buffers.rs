//! The buffers of a workload. `plan` counts them and the trainer makes them, with the same code.

use anetrain_ir::{Result, Type, ValueId};

use super::schedule::EngineSchedule;
use crate::graph::Shape;
use crate::lower::port_shape;

/// Every buffer that passes between kernels. A narrow classifier uses the start of the full one's.
pub struct Buffers<B> {
    /// By value of the schedule, for the activations that a kernel reads or writes. Those that never
    /// live at once share one.
    activations: Vec<Option<B>>,
    /// By kernel of the side lane: its results.
    pub weight_gradients: Vec<Vec<B>>,
    /// What only the host reads of one shard's forward results: the largest logits, the sums and the logits.
    pub classified: Vec<B>,
    /// By shard of the vocabulary, in training: the rest of those results.
    pub exponentials: Vec<B>,
    /// For each token, what turns one shard's exponentials into the gradient of its logits.
    pub shares: B,
    /// The hidden state's gradient is summed over the shards. The sum goes back and forth between
    /// this buffer and its own.
    pub partial_sum: B,
    /// For a narrow classifier: the hidden state of the tokens that have a target, and its gradient.
    pub gathered: Vec<B>,
    /// What rounding has taken from the hidden state. A residual block reads one and writes the other.
    pub remainders: [B; 2],
    /// The first block's remainder.
    pub zeros: B,
    /// The gradient of one shard's logits, if the classifier trains. There are two, so that the
    /// main lane can write one while the side lane reads the other.
    pub d_logits: Vec<B>,
}

impl<B: Clone> Buffers<B> {
    pub fn new(
        schedule: &EngineSchedule,
        mut make: impl FnMut(Shape) -> Result<B>,
    ) -> Result<Self> {
        let EngineSchedule { program, placed, geometry, vocabulary, side, classifiers, .. } =
            schedule;
        let mut all =
            |shapes: &[Shape]| shapes.iter().map(|&shape| make(shape)).collect::<Result<Vec<B>>>();
        let wide = |width| port_shape(Type::Activation(width), *geometry);
        let (hidden, logits) = (wide(program.width()), wide(vocabulary.shard_rows));
        let row = [1, 1, 1, geometry.tokens()];
        let count_if = |holds: bool, count: usize| if holds { count } else { 0 };

        let shared = all(&placed.types.iter().map(|ty| wide(ty.width())).collect::<Vec<_>>())?;
        let mut weight_gradients: Vec<Vec<B>> = Vec::new();
        for (index, spec) in side.iter().enumerate() {
            let is_narrow = classifiers[1..].iter().any(|it| it.weight_grads == Some(index));
            weight_gradients.push(match classifiers[0].weight_grads.filter(|_| is_narrow) {
                Some(full) => weight_gradients[full].clone(),
                None => all(&spec.result_shapes())?,
            });
        }
        Ok(Self {
            activations: placed.of_value.iter().map(|it| it.map(|it| shared[it].clone())).collect(),
            weight_gradients,
            classified: all(&[row, row, logits])?,
            exponentials: all(&vec![
                logits;
                count_if(
                    classifiers[0].backward.is_some(),
                    vocabulary.count()
                )
            ])?,
            gathered: all(&vec![hidden; count_if(classifiers.len() > 1, 2)])?,
            d_logits: all(&vec![logits; count_if(classifiers[0].weight_grads.is_some(), 2)])?,
            remainders: [make(hidden)?, make(hidden)?],
            zeros: make(hidden)?,
            partial_sum: make(hidden)?,
            shares: make(row)?,
        })
    }

    /// The buffer of an activation, unless no kernel uses it.
    pub fn get(&self, value: ValueId) -> Option<&B> {
        self.activations[value].as_ref()
    }

    pub fn of(&self, value: ValueId) -> &B {
        self.get(value).expect("a kernel uses the value")
    }
}
