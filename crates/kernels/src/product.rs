//! Shares a product among threads. Each element is summed by one task, in one order.

use crate::pool::{Pool, share};
use crate::simd::Simd;
use crate::tile::{Product, TILE_PANELS};

/// The fewest multiplications worth a task of their own.
const GRAIN: usize = 1 << 17;

/// The rows and columns that a task aims for.
#[inline]
fn task_shape(product: &Product) -> [usize; 2] {
    if cfg!(target_os = "macos") {
        // Accelerate works on copies, whose cost is least for squares.
        [crate::memory::BLOCK; 2]
    } else if product.transpose_a {
        // Wide, so that each transposed strip is used often, and low, so that the sums stay cached.
        [48, 1024]
    } else {
        // High, so that a weight comes from memory once, and narrow, so that it then stays cached.
        [528, 96]
    }
}

/// Computes `product`. Returns the sum of squares that it asks for, or 0.
pub unsafe fn parallel<S: Simd>(pool: &Pool, product: &Product) -> f64 {
    let (rows, columns) = (product.out.rows, product.out.columns);
    // Whole tiles, once there are so many that uneven shares do not matter.
    let row_unit = if rows >= 64 * S::LANES { TILE_PANELS * S::LANES } else { S::LANES };
    let [down, across] = cuts(product, [row_unit, S::LANES], pool.threads());
    pool.sum(down * across, |task| {
        let rows = share(rows, row_unit, down, task / across);
        let columns = share(columns, S::LANES, across, task % across);
        serial::<S>(&product.block::<S>(rows, columns, 0..product.depth()))
    })
}

/// Into how many parts to cut the rows and the columns. Each part has at least one of its `units`.
fn cuts(product: &Product, units: [usize; 2], threads: usize) -> [usize; 2] {
    let (shape, depth) = ([product.out.rows, product.out.columns], product.depth());
    let most = [0, 1].map(|axis| shape[axis].div_ceil(units[axis]));
    let mut cuts = [0, 1].map(|axis| shape[axis].div_ceil(task_shape(product)[axis]));

    let wanted = (shape[0] * shape[1] * depth / GRAIN).min(threads);
    while cuts[0] * cuts[1] < wanted && cuts != most {
        let is_high = cuts[0] < most[0] && shape[0] / cuts[0] > 2 * shape[1] / cuts[1];
        cuts[usize::from(!is_high && cuts[1] < most[1])] += 1;
    }
    // A last round that only some threads take part in matters when the rounds are few.
    let axis = usize::from(!product.transpose_a && most[1] > cuts[1]);
    let comes_out_even = |&count: &usize| (count * cuts[1 - axis]).is_multiple_of(threads);
    if wanted == threads && cuts[0] * cuts[1] < 16 * threads {
        cuts[axis] = (cuts[axis]..=most[axis].min(2 * cuts[axis]))
            .find(comes_out_even)
            .unwrap_or(cuts[axis]);
    }
    cuts
}

/// Computes `product` on this thread, in the fastest way that the system has.
pub unsafe fn serial<S: Simd>(product: &Product) -> f64 {
    #[cfg(target_os = "macos")]
    if product.out.rows.min(product.out.columns).min(product.depth()) >= crate::blas::SMALLEST {
        // Every thread of the pool has a part of its own.
        crate::accelerate::set_threaded(false);
        return crate::blas::multiply::<S>(product, crate::accelerate::sgemm);
    }
    crate::tile::multiply::<S>(product)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Panels;
    use crate::memory::Memory;
    use crate::panels::{Strided, pack};
    use crate::simd::{Isa, with_isa};

    /// Small integers, whose products are exact in any order.
    fn entry(seed: usize, row: usize, column: usize) -> f32 {
        ((row * row + seed * column + row * column) % 7) as f32 - 3.0
    }

    unsafe fn filled<S: Simd>(
        seed: usize,
        shape: [usize; 2],
        transposed: bool,
    ) -> (Memory, Panels) {
        let mut plain: Vec<f32> =
            (0..shape[0] * shape[1]).map(|at| entry(seed, at / shape[1], at % shape[1])).collect();
        let plain = Strided::row_major(plain.as_mut_ptr(), shape[1]);
        let (plain, [rows, columns]) =
            if transposed { (plain.transposed(), [shape[1], shape[0]]) } else { (plain, shape) };
        let memory = Memory::new(Panels::floats(rows, columns, S::LANES), "a test").unwrap();
        let panels = Panels::new(memory.at(0), rows, columns, S::LANES);
        pack::<S>(plain, panels);
        (memory, panels)
    }

    unsafe fn plain_sgemm(
        [m, n, k]: [usize; 3],
        a: Strided,
        b: Strided,
        out: Strided,
        add: bool,
    ) -> bool {
        for (r, c) in (0..m * n).map(|at| (at / n, at % n)) {
            let sum: f32 = (0..k).map(|i| *a.at(r, i).data * *b.at(i, c).data).sum();
            *out.at(r, c).data = sum + if add { *out.at(r, c).data } else { 0.0 };
        }
        true
    }

    unsafe fn check<S: Simd>([m, n, k]: [usize; 3], multiply: impl Fn(&Product) -> f64) {
        let exact = |r, c| {
            entry(3, r, c) + 2.0 * (0..k).map(|i| entry(1, r, i) * entry(2, i, c)).sum::<f32>()
        };
        let expected: Vec<f32> = (0..m * n).map(|at| exact(at / n, at % n)).collect();
        for (transpose_a, transpose_b) in
            [(false, false), (false, true), (true, false), (true, true)]
        {
            let (_a, a) = filled::<S>(1, [m, k], transpose_a);
            let (_b, b) = filled::<S>(2, [k, n], transpose_b);
            let (_out, out) = filled::<S>(3, [m, n], false);
            let addend = Some(out);
            let squares = multiply(&Product {
                a,
                transpose_a,
                b,
                transpose_b,
                factor: 2.0,
                addend,
                out,
                measure: true,
            });
            let actual: Vec<f32> = (0..m * n).map(|at| *out.element::<S>(at / n, at % n)).collect();
            assert_eq!(actual, expected, "{} at {m} × {n} × {k}", std::any::type_name::<S>());
            assert!((squares / crate::sum_of_squares(&expected) - 1.0).abs() < 1e-6);
        }
    }

    #[test]
    fn tiles_and_blas_give_the_exact_product_in_every_orientation() {
        let pool = Pool::new(3).unwrap();
        for isa in Isa::available() {
            for shape in [[1, 1, 1], [61, 35, 403], [1030, 9, 17], [20, 1030, 5], [96, 64, 64]] {
                // SAFETY: `check` gives each product matrices of the right shapes.
                with_isa!(isa, S => unsafe {
                    check::<S>(shape, |product| parallel::<S>(&pool, product));
                    check::<S>(shape, |product| crate::blas::multiply::<S>(product, plain_sgemm));
                });
            }
        }
    }
}
