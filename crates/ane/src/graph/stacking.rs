//! The `stacked_weights` rewrite: matrices that multiply the same activations become one.

use super::{Graph, Id, Kind, MOST_ROWS, Node};

impl Graph {
    /// The same graph, with one product in place of those of inputs of at most `most_rows` rows
    /// that share their right operand. Each result is then a slice of it.
    pub fn with_stacked_weights(&self, most_rows: usize) -> Graph {
        let is_stackable = |node: &Node| {
            node.kind == Kind::MatMul([false, false])
                && matches!(self.node(node.args[0]).kind, Kind::Input(_))
                && matches!(node.shape, [1, 1, rows, _] if rows <= most_rows)
        };
        let (mut graph, mut renamed) = (Graph::default(), Vec::<Id>::new());
        for node in &self.nodes {
            let args: Vec<Id> = node.args.iter().map(|arg| renamed[arg.0]).collect();
            let siblings = self.nodes.iter().filter(|other| is_stackable(other));
            let weights: Vec<Id> = match is_stackable(node) {
                true => {
                    siblings.filter(|it| it.args[1] == node.args[1]).map(|it| it.args[0]).collect()
                }
                false => Vec::new(),
            };
            let rows = |weights: &[Id]| weights.iter().map(|&it| self.shape(it)[2]).sum::<usize>();
            let is_declared = weights.iter().all(|weight| weight.0 < renamed.len());
            renamed.push(if weights.len() > 1 && is_declared && rows(&weights) <= MOST_ROWS {
                let matrices: Vec<_> =
                    weights.iter().map(|it| graph.matrix(renamed[it.0])).collect();
                let stacked = graph.stacked(&matrices);
                let product = graph.product(stacked, graph.matrix(args[1])).node;
                let place = weights.iter().position(|&weight| weight == node.args[0]);
                let first = rows(&weights[..place.expect("a product is its own sibling")]);
                graph.slice(product, [0, 0, first, 0], node.shape)
            } else {
                graph.nodes.push(Node { args, ..node.clone() });
                Id(graph.nodes.len() - 1)
            });
        }
        graph.outputs = self.outputs.iter().map(|id| renamed[id.0]).collect();
        graph
    }
}
