//! The buffers of a workload. `plan` counts them and the trainer makes them, with the same code.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anetrain_ir::{Result, Type};

use super::blueprint::Blueprint;
use crate::graph::Shape;
use crate::lower::port_shape;

/// Every buffer that passes between kernels.
pub struct Buffers<B> {
    pub embedded: B,
    /// By call: the forward kernel's results.
    pub forward: Vec<Vec<B>>,
    /// The hidden state's gradient goes round three: one is written, one is read by the chain,
    /// and one is still read on the side.
    pub gradients: Vec<B>,
    /// By recipe of the chain: its other results, in two sets for the same reason.
    pub handed: Vec<[Vec<B>; 2]>,
    /// By recipe of the side: its results.
    pub weight_gradients: Vec<Vec<B>>,
    /// By shard of the vocabulary: the classifier's forward results, and its padding rows.
    pub classified: Vec<Vec<B>>,
    pub padding: Vec<B>,
    /// A one at each token's target, within one shard.
    pub targets: B,
    /// Each token's share of the probability, for one shard.
    pub shares: B,
    /// The gradient that the first shard adds to.
    pub zeros: B,
}

impl<B: Clone> Buffers<B> {
    pub fn new(blueprint: &Blueprint, mut make: impl FnMut(Shape) -> Result<B>) -> Result<Self> {
        let Blueprint { program, geometry, vocabulary, chain, side, classifier, .. } = blueprint;
        let mut all =
            |shapes: &[Shape]| shapes.iter().map(|&shape| make(shape)).collect::<Result<Vec<B>>>();
        let wide = |width| port_shape(Type::Activation(width), *geometry);
        let (hidden, logits) = (wide(program.width()), wide(vocabulary.shard_rows));

        let forward = forward_results(blueprint, &mut all)?;
        let layers = blueprint.layers.iter().flatten();
        let backward = layers.filter_map(|layer| Some(layer.backward.as_ref()?.chain));
        let mut handed = vec![[Vec::new(), Vec::new()]; chain.len()];
        for recipe in backward.chain(classifier.backward) {
            let shapes = &chain[recipe].result_shapes()[1..];
            handed[recipe] = [all(shapes)?, all(shapes)?];
        }
        let gradients = if blueprint.workload.optimizer.is_some() { 3 } else { 0 };
        let (shards, classified) = (vocabulary.count(), chain[classifier.forward].result_shapes());
        Ok(Self {
            forward,
            handed,
            gradients: all(&vec![hidden; gradients])?,
            weight_gradients: side
                .iter()
                .map(|recipe| all(&recipe.result_shapes()))
                .collect::<Result<_>>()?,
            classified: (0..shards).map(|_| all(&classified)).collect::<Result<_>>()?,
            padding: all(&vec![[1, vocabulary.shard_rows, 1, 1]; shards])?,
            embedded: make(hidden)?,
            zeros: make(hidden)?,
            targets: make(logits)?,
            shares: make([1, 1, 1, geometry.tokens()])?,
        })
    }
}

/// Nothing reads the results of an untrained call twice, so such calls take turns with two sets.
fn forward_results<B: Clone>(
    blueprint: &Blueprint,
    mut make: impl FnMut(&[Shape]) -> Result<Vec<B>>,
) -> Result<Vec<Vec<B>>> {
    let (mut sets, mut results) = (HashMap::new(), Vec::new());
    for (index, call) in blueprint.program.calls.iter().enumerate() {
        let recipe = blueprint.layer_of(call).forward;
        let turn = if index + 1 < blueprint.first_trained_call() { index % 2 } else { 2 + index };
        let set: &mut Vec<B> = match sets.entry((recipe, turn)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(make(&blueprint.chain[recipe].result_shapes())?),
        };
        results.push(set.clone());
    }
    Ok(results)
}
