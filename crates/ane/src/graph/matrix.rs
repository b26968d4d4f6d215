//! Matrix products of any size, in parts that every chip takes at its full rate.

use std::ops::Range;

use super::{ALIGN, Binary, Constant, Graph, Id, Kind, MOST_ROWS, Shape};

/// A product that contracts over more is slower in proportion (R56).
pub const FULL_RATE_DEPTH: usize = 4096;

/// The shape of a matrix. If an axis is too long for a height or a width (R11), the same memory is
/// declared with the rows as channels, and each row folded.
pub fn matrix_shape(rows: usize, columns: usize) -> Shape {
    match rows.max(columns) <= MOST_ROWS {
        true => [1, 1, rows, columns],
        false => [1, rows, columns / ALIGN, ALIGN],
    }
}

/// A node, seen as a batch of matrices that a product may read transposed.
#[derive(Clone, Copy)]
pub struct Matrices {
    node: Id,
    batch: [usize; 2],
    /// Rows and columns, as stored.
    size: [usize; 2],
    is_transposed: bool,
}

impl Matrices {
    pub fn transposed_if(self, is_transposed: bool) -> Self {
        Self { is_transposed, ..self }
    }

    pub fn rows(self) -> usize {
        self.size[usize::from(self.is_transposed)]
    }

    pub fn columns(self) -> usize {
        self.size[usize::from(!self.is_transposed)]
    }
}

/// A product, and a small tensor whose largest element bounds it and each part that was added up.
/// The sum alone would not do, as opposite overflows give zero on an M1 (R39).
#[derive(Clone, Copy)]
pub struct Product {
    pub node: Id,
    pub amax: Id,
}

/// The fewest aligned parts of `0..length`, of about one size, that each have at most `most`.
fn parts(length: usize, most: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = length.div_ceil(length.div_ceil(most)).next_multiple_of(ALIGN);
    (0..length).step_by(size).map(move |start| start..length.min(start + size))
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl Graph {
    /// An activation `[1, C, 1, T]`, or a tensor of a [`matrix_shape`], as one matrix.
    pub fn matrix(&self, node: Id) -> Matrices {
        let size = match self.shape(node) {
            [_, 1, rows, columns] => [rows, columns],
            [_, rows, folds, width] => [rows, folds * width],
        };
        Matrices { node, batch: [1, 1], size, is_transposed: false }
    }

    /// A matrix for each index of the first two axes.
    pub fn matrices(&self, node: Id) -> Matrices {
        let [batches, channels, rows, columns] = self.shape(node);
        Matrices { node, batch: [batches, channels], size: [rows, columns], is_transposed: false }
    }

    /// Some rows and columns of `x` as a product sees it, still in their stored order. Columns are
    /// folded first, so that no slice is along the last axis (R37).
    fn block(&mut self, x: Matrices, rows: &Range<usize>, columns: &Range<usize>) -> Id {
        let (rows, columns) = if x.is_transposed { (columns, rows) } else { (rows, columns) };
        let (mut node, count) = (x.node, x.batch[0] * x.batch[1]);
        if [rows.len(), columns.len()] != x.size {
            let width = common_divisor(x.size[1], common_divisor(columns.start, columns.end));
            node = self.reshape(node, [count, x.size[0], x.size[1] / width, width]);
            let begin = [0, rows.start, columns.start / width, 0];
            node = self.slice(node, begin, [count, rows.len(), columns.len() / width, width]);
        }
        self.reshape(node, [x.batch[0], x.batch[1], rows.len(), columns.len()])
    }

    /// `a · b`, as a sum of products that each contract over at most [`FULL_RATE_DEPTH`].
    pub fn contract(&mut self, a: Matrices, b: Matrices) -> Product {
        self.contract_block([a, b], &(0..a.rows()), &(0..b.columns()))
    }

    fn contract_block(
        &mut self,
        [a, b]: [Matrices; 2],
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) -> Product {
        let term = |depth| {
            let (left, right) = (self.block(a, rows, &depth), self.block(b, &depth, columns));
            self.matmul(left, right, [a.is_transposed, b.is_transposed])
        };
        let terms = parts(a.columns(), FULL_RATE_DEPTH).map(term).collect();
        self.add_terms(terms)
    }

    fn add_terms(&mut self, terms: Vec<Id>) -> Product {
        let amaxes: Vec<Id> = terms.iter().map(|&term| self.amax(term, &[1, 2])).collect();
        Product { node: self.fold(Binary::Add, &terms), amax: self.fold(Binary::Add, &amaxes) }
    }

    /// The same for two single matrices, whose other axes may be too long as well. The caller
    /// reshapes the result, which has the product's elements in row-major order.
    pub fn product(&mut self, a: Matrices, b: Matrices) -> Product {
        let (mut strips, mut amaxes) = (Vec::new(), Vec::new());
        let across = parts(b.columns(), MOST_ROWS);
        for rows in parts(a.rows(), MOST_ROWS) {
            let mut blocks = Vec::new();
            for columns in across.clone() {
                let Product { node, amax } = self.contract_block([a, b], &rows, &columns);
                blocks.push(self.matrix(node));
                // Blocks side by side can differ in width, and so would their amaxes.
                amaxes.push(if columns.len() < b.columns() { self.max(amax, &[3]) } else { amax });
            }
            strips.push(self.side_by_side(&blocks));
        }
        Product { node: self.stacked(&strips).node, amax: self.fold(Binary::Maximum, &amaxes) }
    }

    /// One matrix of these, as they are stored, one below another.
    pub fn stacked(&mut self, matrices: &[Matrices]) -> Matrices {
        let columns = matrices[0].size[1];
        self.join(matrices, 1, if columns > MOST_ROWS { ALIGN } else { columns })
    }

    /// One matrix of these, as they are stored, from left to right.
    pub fn side_by_side(&mut self, matrices: &[Matrices]) -> Matrices {
        self.join(matrices, 2, ALIGN)
    }

    /// Joins matrices along an axis, with their rows as channels that are folded to `width`.
    fn join(&mut self, matrices: &[Matrices], axis: usize, width: usize) -> Matrices {
        if let [only] = *matrices {
            return only;
        }
        let fold = |x: &Matrices| self.reshape(x.node, [1, x.size[0], x.size[1] / width, width]);
        let folded: Vec<Id> = matrices.iter().map(fold).collect();
        let joined = self.concat(&folded, axis);
        self.matrix(joined).transposed_if(matrices[0].is_transposed)
    }

    /// Activations `[1, in, 1, T]` through constant weights `[out, in, 1, 1]`, in parts of at most
    /// [`MOST_ROWS`] input channels (R13).
    pub fn convolve(&mut self, x: Id, weights: Id) -> Product {
        let ([outputs, inputs, ..], tokens) = (self.shape(weights), self.shape(x)[3]);
        let term = |depth: Range<usize>| {
            let x = self.slice(x, [0, depth.start, 0, 0], [1, depth.len(), 1, tokens]);
            let weights =
                if depth.len() == inputs { weights } else { self.constant_columns(weights, depth) };
            self.push(Kind::Conv, &[x, weights], [1, outputs, 1, tokens])
        };
        let terms = parts(inputs, MOST_ROWS).map(term).collect();
        self.add_terms(terms)
    }

    fn constant_columns(&mut self, weights: Id, columns: Range<usize>) -> Id {
        fn take<T: Copy>(all: &[T], width: usize, columns: &Range<usize>) -> Vec<T> {
            all.chunks(width).flat_map(|row| &row[columns.clone()]).copied().collect()
        }
        let [rows, width, ..] = self.shape(weights);
        let part = match &self.node(weights).kind {
            Kind::Constant(Constant::Half(all)) => {
                Constant::Half(take(all, width, &columns).into())
            }
            Kind::Constant(Constant::Int8 { codes, scale }) => {
                Constant::Int8 { codes: take(codes, width, &columns).into(), scale: *scale }
            }
            _ => unreachable!("a convolution's weights are a constant matrix"),
        };
        self.push(Kind::Constant(part), &[], [rows, columns.len(), 1, 1])
    }
}
