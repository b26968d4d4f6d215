//! Every kernel of a product against sums in f64.

use anetrain_ir::{Affine, Float, Storage};
use half::bf16;

use super::*;
use crate::matrix_vector::{self, MOST_VECTORS, Target, Vectors};
use crate::memory::Memory;
use crate::panels::{Strided, pack};
use crate::simd::{Isa, with_isa};
use crate::{Packed, TokenRows};

const ORIENTATIONS: [[bool; 2]; 4] = [[false, false], [false, true], [true, false], [true, true]];

/// A row-major matrix.
#[derive(Clone)]
struct Plain {
    values: Vec<f32>,
    shape: [usize; 2],
}

impl Plain {
    fn new(shape: [usize; 2], entry: impl Fn(usize, usize) -> f32) -> Self {
        Self {
            values: (0..shape[0] * shape[1])
                .map(|at| entry(at / shape[1], at % shape[1]))
                .collect(),
            shape,
        }
    }

    /// Small integers, whose products are exact in any order.
    fn integers(seed: usize, shape: [usize; 2]) -> Self {
        Self::new(shape, |row, column| {
            ((row * row + seed * column + row * column) % 7) as f32 - 3.0
        })
    }

    /// Numbers within ±1 that use all of their bits.
    fn fractions(seed: usize, shape: [usize; 2]) -> Self {
        Self::new(shape, |row, column| ((seed + 977 * row + column * column) as f64).sin() as f32)
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.shape[1] + column]
    }

    fn transposed_if(&self, transposed: bool) -> Self {
        if transposed {
            Self::new([self.shape[1], self.shape[0]], |row, column| self.at(column, row))
        } else {
            self.clone()
        }
    }

    fn in_bf16(&self) -> Self {
        Self::new(self.shape, |row, column| bf16::from_f32(self.at(row, column)).to_f32())
    }

    /// `addend + 2 · self · b`.
    fn product(&self, b: &Self, addend: &Self) -> Self {
        Self::new(addend.shape, |row, column| {
            let terms =
                (0..b.shape[0]).map(|i| f64::from(self.at(row, i)) * f64::from(b.at(i, column)));
            (f64::from(addend.at(row, column)) + 2.0 * terms.sum::<f64>()) as f32
        })
    }

    unsafe fn panels<S: Simd>(&self) -> (Memory, Panels) {
        let [rows, columns] = self.shape;
        let memory = Memory::new(S::LAYOUT.floats(rows, columns), "a test").unwrap();
        let panels = Panels::new(memory.at(0), rows, columns, S::LAYOUT);
        pack::<S>(Strided::row_major(self.values.as_ptr().cast_mut(), columns), panels);
        (memory, panels)
    }

    /// Also takes the values that the packed matrix holds.
    unsafe fn pack<S: Simd>(&mut self, storage: Storage) -> (Memory, Packed) {
        let mut words = vec![0; storage.words(self.values.len())];
        storage.pack(&self.values, &mut words);
        storage.widen(&words, &mut self.values);
        let memory = Memory::new(Packed::words(self.shape, storage, S::LANES), "a test").unwrap();
        let packed = Packed::new(memory.at(0), self.shape, storage, S::LANES);
        packed.write_rows::<S>(0, &words);
        (memory, packed)
    }

    fn largest_difference(&self, actual: &[f32]) -> f32 {
        let differences = self.values.iter().zip(actual).map(|(a, b)| (a - b).abs());
        differences.max_by(f32::total_cmp).unwrap()
    }
}

/// The values of `addend + 2 · a · b` on three threads, where `b` is given as it is stored.
unsafe fn run<S: Simd>(
    a: &Plain,
    b: Weight,
    addend: &Plain,
    [transpose_a, transpose_b]: [bool; 2],
    precision: Precision,
) -> Vec<f32> {
    let ((_a, a), (_out, out)) = (a.transposed_if(transpose_a).panels::<S>(), addend.panels::<S>());
    let product = Product {
        a,
        transpose_a,
        b,
        transpose_b,
        factor: 2.0,
        addend: Some(out),
        out,
        measure: true,
    };
    let squares = parallel::<S>(&Pool::new(3).unwrap(), &product, precision);
    let actual = Plain::new(addend.shape, |row, column| *out.element::<S>(row, column)).values;
    assert!((squares / crate::sum_of_squares(&actual) - 1.0).abs() < 1e-6);
    actual
}

fn storages() -> Vec<Storage> {
    let floats = [Float::Bf16, Float::F16, Float::F32];
    let affine = |(index, bits)| {
        Storage::Affine(Affine {
            bits,
            group: Affine::GROUPS[index % 3],
            float: floats[index / 2 % 3],
        })
    };
    let quantized = Affine::BITS.into_iter().chain([4, 8, 4]).enumerate().map(affine);
    quantized.chain([Storage::Float(Float::Bf16), Storage::Float(Float::F16)]).collect()
}

#[test]
fn the_product_of_integers_is_exact_in_every_orientation() {
    for [m, n, k] in [[1, 1, 1], [61, 35, 403], [1030, 9, 17], [20, 1030, 5], [96, 64, 64]] {
        let (a, b, addend) =
            (Plain::integers(1, [m, k]), Plain::integers(2, [k, n]), Plain::integers(3, [m, n]));
        let expected = a.product(&b, &addend).values;
        for (isa, orientation) in Isa::available().flat_map(|isa| ORIENTATIONS.map(|it| (isa, it)))
        {
            // SAFETY: the matrices have the right shapes.
            let actual = with_isa!(isa, S => unsafe {
                let (_b, b) = b.transposed_if(orientation[1]).panels::<S>();
                run::<S>(&a, Weight::Floats(b), &addend, orientation, Precision::F32)
            });
            assert_eq!(actual, expected, "{isa:?} at {m} × {n} × {k}");
        }
    }
}

#[test]
fn every_bf16_unit_multiplies_the_rounded_operands_and_sums_in_f32() {
    for [m, n, k] in [[32, 32, 32], [61, 35, 803], [530, 70, 33], [400, 96, 384]] {
        let (a, b, addend) =
            (Plain::fractions(1, [m, k]), Plain::fractions(2, [k, n]), Plain::fractions(3, [m, n]));
        let (expected, limit) = (a.in_bf16().product(&b.in_bf16(), &addend), 2e-4);
        assert!(expected.largest_difference(&a.product(&b, &addend).values) > 50.0 * limit);
        let units = Isa::available().map(|isa| (isa, Bf16Unit::None));
        for (isa, unit) in units.chain(Bf16Unit::available().map(|unit| (Isa::best(), unit))) {
            for orientation in ORIENTATIONS {
                // SAFETY: as above.
                let actual = with_isa!(isa, S => unsafe {
                    let (_b, b) = b.transposed_if(orientation[1]).panels::<S>();
                    run::<S>(&a, Weight::Floats(b), &addend, orientation, Precision::Bf16(unit))
                });
                let error = expected.largest_difference(&actual);
                assert!(
                    error < limit,
                    "{error} on {isa:?} and {unit:?}, {orientation:?} at {m} × {n} × {k}"
                );
            }
        }
    }
}

/// A packed table of 96 rows in which two are token rows, and the values that it stands for.
unsafe fn with_table<S: Simd>(storage: Storage, check: impl FnOnce(&Plain, Weight)) {
    const IDS: [u32; 2] = [5, 90];
    let (mut table, rows) = (Plain::fractions(2, [96, 512]), Plain::fractions(4, [2, 512]));
    let ((_table, packed), (_rows, values)) = (table.pack::<S>(storage), rows.panels::<S>());
    for (&id, row) in IDS.iter().zip(rows.values.chunks(512)) {
        table.values[id as usize * 512..][..512].copy_from_slice(row);
    }
    check(&table, Weight::Packed(packed.with_token_rows(Some(TokenRows { ids: &IDS, values }))));
}

#[test]
fn a_packed_weight_gives_the_product_of_its_widened_values() {
    let precisions = [Precision::F32, Precision::Bf16(Bf16Unit::best())];
    for (isa, storage) in
        Isa::available().flat_map(|isa| storages().into_iter().map(move |it| (isa, it)))
    {
        // SAFETY: as above.
        with_isa!(isa, S => unsafe {
            with_table::<S>(storage, |table, packed| {
                let (_widened, widened) = table.panels::<S>();
                for (transpose_b, precision) in [false, true].into_iter().flat_map(|it| precisions.map(|precision| (it, precision))) {
                    let [depth, columns] = table.transposed_if(transpose_b).shape;
                    let (a, addend) = (Plain::fractions(1, [33, depth]), Plain::fractions(3, [33, columns]));
                    let [actual, values] = [packed, Weight::Floats(widened)].map(|b| run::<S>(&a, b, &addend, [false, transpose_b], precision));
                    // A fused multiply and add rounds once less, which only scales in f32 can show.
                    // A BLAS sums a weight that it reads in place in one pass. The sums reach 400.
                    let is_exact = !S::COLUMN_MAJOR && storage.affine().is_none_or(|it| it.float != Float::F32);
                    let limit = if is_exact { 0.0 } else if precision == Precision::F32 { 1e-3 } else { 1e-2 };
                    let error = Plain { values, ..addend }.largest_difference(&actual);
                    assert!(error <= limit, "{error} for {storage:?} on {isa:?} in {precision:?}");
                }
            })
        });
    }
}

#[test]
fn a_packed_weight_gives_its_rows_and_its_product_with_a_vector() {
    let pool = Pool::new(3).unwrap();
    let mut x = Plain::fractions(1, [512, 1]);
    // An outlier costs the others in its group their last bits, and a group may be all zeros.
    x.values[7] = 100.0;
    x.values[128..256].fill(0.0);
    for (isa, storage) in
        Isa::available().flat_map(|isa| storages().into_iter().map(move |it| (isa, it)))
    {
        // SAFETY: as above.
        with_isa!(isa, S => unsafe {
            with_table::<S>(storage, |table, packed| {
                let mut rows = vec![0.0; table.values.len()];
                (0..96).for_each(|row| packed.copy_row::<S>(row, &raw mut rows[row * 512], 1));
                assert_eq!(rows, table.values);

                let zeros = Plain::new([96, 1], |_, _| 0.0);
                let (_out, out) = zeros.panels::<S>();
                let apply = |x: &[f32]| {
                    let target = Target::new(out).scaled_and_added(2.0, None);
                    matrix_vector::parallel::<S>(&pool, &[(packed, target)], Vectors::new(x.as_ptr(), 512, 1));
                    out.as_slice().to_vec()
                };
                // The results reach 200, and the 18 bits of an element for 8-bit codes allow this.
                let error = table.product(&x, &zeros).largest_difference(&apply(&x.values));
                assert!(error < 5e-3, "{error} for {storage:?} on {isa:?}");
                let mut spoilt = x.values.clone();
                spoilt[300] = f32::NAN;
                assert!(apply(&spoilt).iter().all(|value| value.is_nan()), "{storage:?} on {isa:?}");

                let all = Plain::fractions(2, [MOST_VECTORS, 512]).values;
                let alone: Vec<f32> = all.chunks(512).flat_map(apply).collect();
                for count in 2..=MOST_VECTORS {
                    let mut together = vec![0.0; count * 96];
                    let target = Target::new(Panels { data: together.as_mut_ptr(), ..out });
                    let product = [(packed, target.scaled_and_added(2.0, None))];
                    matrix_vector::parallel::<S>(&pool, &product, Vectors::new(all.as_ptr(), 512, count));
                    assert_eq!(together, alone[..count * 96], "{count} of {storage:?} on {isa:?}");
                }
            })
        });
    }
}
