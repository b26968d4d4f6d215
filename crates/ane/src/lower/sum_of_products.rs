//! Sums of products, such as a linear layer with its adapter, or the gradient that q, k and v send
//! back to their input.

use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Kind, Matrices, Product, padded};
use crate::scaling::{Exponent, PRODUCT_TARGET, TARGET};

/// A term is thin if it contracts over at most this much, and a quarter of what another does.
pub const THIN: usize = 64;

/// `w · x`, or `wᵀ · x`.
#[derive(Clone)]
pub struct Term {
    pub x: ScaledNode,
    pub w: ScaledNode,
    pub transposed: bool,
    /// The channels of `x`.
    pub depth: usize,
}

impl Term {
    fn exponent(&self) -> Exponent {
        &self.x.exponent + &self.w.exponent
    }
}

impl Lowering {
    /// `terms` is not empty, and each gives `width` channels.
    pub fn sum_of_products(&mut self, terms: Vec<Term>, width: usize) -> ScaledNode {
        let deepest = terms.iter().map(|term| term.depth).max().unwrap_or(0);
        let is_input =
            |term: &Term| !matches!(self.graph.node(term.w.node).kind, Kind::Constant(_));
        let is_alike = |term: &Term| is_input(term) && term.transposed == terms[0].transposed;
        let can_join = self.rewrites.joined_products && terms.iter().all(is_alike);
        let (thin, deep): (Vec<Term>, Vec<Term>) =
            terms.into_iter().partition(|term| term.depth <= THIN.min(deepest / 4));
        if can_join && self.joining_moves_less(&deep, &thin, width) {
            return self.one_product(deep, &thin);
        }
        let products: Vec<ScaledNode> =
            deep.iter().map(|term| self.linear(&term.x, &term.w, term.transposed)).collect();
        let sum = products.into_iter().reduce(|sum, product| self.add(&sum, &product));
        let sum = sum.expect("the deepest term is not thin");
        let groups = thin.chunks(if can_join { thin.len().max(1) } else { 1 });
        groups.fold(sum, |sum, terms| self.add_thin(&sum, terms))
    }

    /// Counts the elements that each way reads and writes beside the products themselves.
    fn joining_moves_less(&self, deep: &[Term], thin: &[Term], width: usize) -> bool {
        let (tokens, width) = (self.geometry.tokens(), padded(width));
        let depth: usize = deep.iter().chain(thin).map(|term| padded(term.depth)).sum();
        // Both operands are copied, and several deep terms have their weights scaled before that.
        let weight_passes = if deep.len() > 1 { 4 } else { 2 };
        let joined = depth * (2 * tokens + weight_passes * width);
        // A further deep term is reported, and both sides are scaled and added. Thin ones are written
        // together, and added.
        let passes = 9 * (deep.len() - 1) + 4 * usize::from(!thin.is_empty());
        joined < passes * width * tokens
    }

    /// `[w₁ w₂ …] · [x₁; x₂; …]`.
    fn one_product(&mut self, mut terms: Vec<Term>, thin: &[Term]) -> ScaledNode {
        if let [only] = &mut terms[..] {
            only.x = self.adjustable(&only.x, PRODUCT_TARGET);
        } else {
            let exponent = self.scaling.free_exponent(terms.iter().map(Term::exponent).collect());
            for Term { x, w, .. } in &mut terms {
                self.limit(x, PRODUCT_TARGET);
                let scaled = self.stored_at(w, 1.0, &(&exponent - &x.exponent));
                *w = self.limit(&scaled, TARGET);
            }
        }
        let (exponent, span) = (terms[0].exponent(), terms[0].x.span);
        terms.extend(thin.iter().map(|term| self.thin_at(term, &exponent)));
        let product = self.joined(&terms);
        let sum = self.measured(product, exponent, span);
        self.limit(&sum, PRODUCT_TARGET)
    }

    /// The product of terms that are all at one exponent.
    fn joined(&mut self, terms: &[Term]) -> Product {
        let transposed = terms[0].transposed;
        if let [Term { x, w, .. }] = terms {
            return self.apply(w.node, x.node, transposed);
        }
        let matrices = |node: fn(&Term) -> &ScaledNode| -> Vec<Matrices> {
            terms.iter().map(|term| self.graph.matrix(node(term).node)).collect()
        };
        let (weights, inputs) = (matrices(|term| &term.w), matrices(|term| &term.x));
        let weights = if transposed {
            self.graph.stacked(&weights)
        } else {
            self.graph.side_by_side(&weights)
        };
        let inputs = self.graph.stacked(&inputs);
        self.activations(weights.transposed_if(transposed), inputs)
    }

    /// Adds terms whose size follows from that of their operands, so they need no report.
    fn add_thin(&mut self, sum: &ScaledNode, terms: &[Term]) -> ScaledNode {
        let terms: Vec<Term> = terms.iter().map(|term| self.thin_at(term, &sum.exponent)).collect();
        let mut bound = self.bound(sum);
        for Term { x, w, depth, .. } in &terms {
            let own = self.bound_of_product([x, w]).times(*depth as f32);
            bound = self.scaling.sum_of([bound, own]);
        }
        let addend = self.joined(&terms).node;
        let sum = sum.viewed(self.graph.add(sum.node, addend)).within(bound);
        self.limit(&sum, PRODUCT_TARGET)
    }

    /// A thin term whose product comes out at `exponent`, by factors on its small operand. The first
    /// takes that to the top of the range, so that the second cannot be too large.
    fn thin_at(&mut self, term: &Term, exponent: &Exponent) -> Term {
        let raised = self.rescale(&term.x, 1.0, PRODUCT_TARGET);
        let x = self.stored_at(&raised, 1.0, &(exponent - &term.w.exponent));
        Term { x: self.limit(&x, PRODUCT_TARGET), ..term.clone() }
    }
}
