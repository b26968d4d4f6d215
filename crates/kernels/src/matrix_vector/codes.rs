//! A weight in codes of 4 or 8 bits, which are multiplied as integers and never widened.

use anetrain_ir::Affine;

use super::digits::Digits;
use super::{Target, fetch_ahead};
use crate::Packed;
use crate::packed::load_pair;
use crate::simd::{Simd, vectorized};

/// `x` has the digits of `count` vectors.
pub(super) unsafe fn multiply<S: Simd>(
    w: Packed,
    affine: Affine,
    x: Digits,
    count: usize,
    target: Target,
) {
    match (S::has_vnni(), affine.bits) {
        (true, 8) => Codes::<true, false> { w, affine, x, count, target }.multiply::<S>(),
        (true, _) => Codes::<true, true> { w, affine, x, count, target }.multiply::<S>(),
        (false, _) => Codes::<false, true> { w, affine, x, count, target }.multiply::<S>(),
    }
}

#[derive(Clone, Copy)]
struct Codes<const VNNI: bool, const IN_NIBBLES: bool> {
    w: Packed,
    affine: Affine,
    x: Digits,
    count: usize,
    target: Target,
}

impl<const VNNI: bool, const IN_NIBBLES: bool> Codes<VNNI, IN_NIBBLES> {
    /// Each stream has a sum for every digit of every vector, so registers allow only two. One wide
    /// vector keeps up with memory on a single stream, which memory serves fastest.
    unsafe fn multiply<S: Simd>(self) {
        match self.count {
            1 if S::LANES == 16 => self.sweep::<S, 1, 1>(),
            1 => self.sweep::<S, 1, 2>(),
            3.. if S::LANES == 16 => self.sweep::<S, 4, 2>(),
            _ => self.sweep::<S, 2, 2>(),
        }
    }

    /// A few panels meet all vectors, `WIDTH` at a time, while they are cached.
    unsafe fn sweep<S: Simd, const WIDTH: usize, const STREAMS: usize>(self) {
        vectorized!(S, {
            let count = self.target.out.panels::<S>();
            let apart = count.div_ceil(STREAMS);
            for first_panel in 0..apart {
                let panels =
                    std::array::from_fn(|stream| (count - 1).min(first_panel + stream * apart));
                for first in (0..self.count).step_by(WIDTH) {
                    // The last vector stands in for any past it.
                    let x = std::array::from_fn(|index| {
                        self.x.of_vector((first + index).min(self.count - 1))
                    });
                    let totals = self.totals::<S, WIDTH, STREAMS>(panels, x);
                    for (vector, totals) in (first..self.count).zip(totals) {
                        for (panel, total) in (first_panel..count).step_by(apart).zip(totals) {
                            self.target.of_vector(vector).write(panel, total);
                        }
                    }
                }
            }
        })
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "each loop unrolls into registers")]
    unsafe fn totals<S: Simd, const WIDTH: usize, const STREAMS: usize>(
        self,
        panels: [usize; STREAMS],
        x: [Digits; WIDTH],
    ) -> [[S; STREAMS]; WIDTH] {
        let Self { w, affine, .. } = self;
        let (header, group_words) = (affine.header_words(), affine.group_words());
        let mut totals = [[S::zero(); STREAMS]; WIDTH];
        for index in 0..w.columns / affine.group {
            let (first, mut sums) = (index * group_words, [[[S::zero(); 3]; STREAMS]; WIDTH]);
            for word in 0..group_words - header {
                for half in 0..1 + usize::from(IN_NIBBLES) {
                    let mut codes = [S::zero(); STREAMS];
                    for stream in 0..STREAMS {
                        let address = w.vector::<S>(panels[stream], first + header + word);
                        codes[stream] = S::load(address);
                        if half == 0 {
                            fetch_ahead::<S, STREAMS>(address, word);
                        }
                        if IN_NIBBLES {
                            codes[stream] = codes[stream]
                                .shift_right(4 * half as u32)
                                .and(S::bits(0x0f0f_0f0f));
                        }
                    }
                    for vector in 0..WIDTH {
                        for digit in 0..3 {
                            let bytes = x[vector].group::<S>(index).bytes(word, digit, half);
                            for stream in 0..STREAMS {
                                let sum = &mut sums[vector][stream][digit];
                                *sum = sum.add_byte_products::<VNNI>(codes[stream], bytes);
                            }
                        }
                    }
                }
            }
            for stream in 0..STREAMS {
                let address = w.vector::<S>(panels[stream], first);
                fetch_ahead::<S, STREAMS>(address, 0);
                let ([scale, bias], base) =
                    (load_pair::<S>(affine.float, address), S::splat(256.0));
                for vector in 0..WIDTH {
                    let ([low, middle, high], group) =
                        (sums[vector][stream], x[vector].group::<S>(index));
                    let steps = high
                        .to_floats()
                        .mul_add(base, middle.to_floats())
                        .mul_add(base, low.to_floats());
                    let in_steps = scale.mul_add(steps, bias * group.sum());
                    totals[vector][stream] = in_steps.mul_add(group.step(), totals[vector][stream]);
                }
            }
        }
        totals
    }
}
