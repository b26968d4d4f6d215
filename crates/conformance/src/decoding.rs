//! Decoding from a cache, against the reference's full pass over the whole sequence.

use anetrain_ir::{Decoder, Device, Error, Feed, Reference};

use crate::compare::{Outcome, ensure, within};
use crate::family_cases::hybrid;
use crate::suite::Check;
use crate::{Case, Llama, Suite, random_tokens, relative_error};

/// A decoder on the device and one on the reference, fed the same tokens.
struct Pair {
    device: Box<dyn Decoder>,
    reference: Box<dyn Decoder>,
    vocabulary: usize,
    tolerance: f64,
    seed: u64,
}

impl Pair {
    /// Feeds chunks of these lengths, and compares the logits after each.
    fn feed(&mut self, chunks: &[usize]) -> Outcome {
        for &count in chunks {
            self.seed += 1;
            let tokens = random_tokens(count, self.vocabulary, self.seed);
            let what = format!("feeding {count} at position {}", self.reference.position(0));
            let [mut actual, mut expected] = [0, 1].map(|_| vec![f32::NAN; self.vocabulary]);
            self.device.feed(&tokens, &mut actual).map_err(|error| format!("{what}: {error}"))?;
            self.reference.feed(&tokens, &mut expected)?;
            within(&what, relative_error(&actual, &expected), self.tolerance)?;
            self.positions_agree()?;
        }
        Ok(())
    }

    /// Feeds so many tokens to each of these sequences at once.
    fn feed_each(&mut self, counts: &[(usize, usize)]) -> Outcome {
        self.seed += 100;
        let draw = |&(sequence, count): &(usize, usize)| {
            random_tokens(count, self.vocabulary, self.seed + sequence as u64)
        };
        let tokens: Vec<Vec<u32>> = counts.iter().map(draw).collect();
        let feeds: Vec<Feed> = counts
            .iter()
            .zip(&tokens)
            .map(|(&(sequence, _), tokens)| Feed { sequence, tokens })
            .collect();
        let [mut actual, mut expected] =
            [0, 1].map(|_| vec![f32::NAN; feeds.len() * self.vocabulary]);
        self.device.feed_each(&feeds, &mut actual)?;
        self.reference.feed_each(&feeds, &mut expected)?;
        let rows = actual.chunks(self.vocabulary).zip(expected.chunks(self.vocabulary));
        for (&(sequence, _), (actual, expected)) in counts.iter().zip(rows) {
            within(
                &format!("sequence {sequence} of {counts:?}"),
                relative_error(actual, expected),
                self.tolerance,
            )?;
        }
        Ok(())
    }

    fn truncate(&mut self, position: usize) -> Outcome {
        self.device.truncate(0, position);
        self.reference.truncate(0, position);
        self.positions_agree()
    }

    /// The device must refuse these tokens, and stay where it was.
    fn refuses(&mut self, fault: &str, tokens: &[u32]) -> Outcome {
        let result = self.device.feed(tokens, &mut vec![0.0; self.vocabulary]);
        ensure(matches!(result, Err(Error::Input(_))), &format!("{fault} is not refused"))?;
        self.positions_agree()
    }

    fn positions_agree(&self) -> Outcome {
        let (actual, expected) = (self.device.position(0), self.reference.position(0));
        ensure(actual == expected, &format!("the position is {actual}, not {expected}"))
    }
}

impl Suite<'_> {
    /// Decodes every case, in chunks and token by token.
    pub fn decoding(&self) {
        self.each_case("decoding", |case| self.check_decoding(case, &[5, 1, 1, 3, 1]));
    }

    /// Long sequences, several at once, truncation, the capacity and bad input.
    pub fn decoding_contract(&self) {
        let checks: &[(&str, Check<'_>)] = &[
            ("single_tokens", |suite| suite.check_decoding(&model(), &[1; 12])),
            ("across_128", |suite| suite.check_decoding(&model(), &[126, 1, 1, 1, 1, 20, 1])),
            ("long_chunks", |suite| suite.check_decoding(&model(), &[3, 270, 1])),
            ("states_in_long_chunks", |suite| suite.check_decoding(&hybrid(), &[1, 2, 540, 1, 40])),
            ("truncation", |suite| suite.forgets_truncated_tokens(&model())),
            ("truncation_of_states", |suite| suite.forgets_truncated_tokens(&hybrid())),
            ("several_sequences", |suite| suite.keeps_sequences_apart(&model())),
            ("several_states", |suite| suite.keeps_sequences_apart(&hybrid())),
            ("bad_input", Self::refuses_bad_tokens),
        ];
        self.each_check("decoding contract", checks);
    }

    /// The chunks fill the decoder exactly.
    pub(crate) fn check_decoding(&self, case: &Case, chunks: &[usize]) -> Outcome {
        self.decoders(case, chunks.iter().sum())?.feed(chunks)
    }

    fn decoders(&self, case: &Case, capacity: usize) -> Outcome<Pair> {
        Ok(Pair {
            device: self.device.load_decoder(&case.program, capacity, &case.weights)?,
            reference: Reference.load_decoder(&case.program, capacity, &case.weights)?,
            vocabulary: case.program.vocabulary(),
            tolerance: self.tolerance,
            seed: 0,
        })
    }

    fn forgets_truncated_tokens(&self, case: &Case) -> Outcome {
        let mut pair = self.decoders(case, 160)?;
        pair.feed(&[140])?;
        for (position, chunks) in [(200, [1, 2]), (6, [1, 4]), (9, [3, 1]), (0, [2, 1])] {
            pair.truncate(position)?;
            pair.feed(&chunks)?;
        }
        Ok(())
    }

    fn keeps_sequences_apart(&self, case: &Case) -> Outcome {
        let mut pair = self.decoders(case, 300)?;
        if pair.device.most_sequences() == 1 {
            let second = pair
                .device
                .feed_each(&[Feed { sequence: 1, tokens: &[1] }], &mut vec![0.0; pair.vocabulary]);
            return ensure(second.is_err(), "a second sequence is not refused");
        }
        pair.feed_each(&[(2, 255), (0, 1), (1, 1), (3, 40)])?;
        pair.feed_each(&[(0, 1), (3, 1), (2, 1)])?;
        for (from, to, tokens) in [(3, 1, 17), (2, 4, 9), (3, 0, 99)] {
            pair.device.copy_prefix(from, to, tokens)?;
            pair.reference.copy_prefix(from, to, tokens)?;
        }
        // One of them outgrows its first cache here.
        pair.feed_each(&(0..11).rev().map(|sequence| (sequence, 1)).collect::<Vec<_>>())?;
        pair.feed_each(&[(1, 2), (4, 1), (9, 1)])?;
        let twice = pair.device.feed_each(
            &[Feed { sequence: 1, tokens: &[1] }; 2],
            &mut vec![0.0; 2 * pair.vocabulary],
        );
        ensure(twice.is_err(), "a sequence that is fed twice at once is not refused")
    }

    fn refuses_bad_tokens(&self) -> Outcome {
        let mut pair = self.decoders(&model(), 10)?;
        pair.refuses("a prompt past the capacity", &[1; 11])?;
        pair.feed(&[7])?;
        pair.refuses("an empty chunk", &[])?;
        pair.refuses("an id outside the vocabulary", &[1, pair.vocabulary as u32])?;
        pair.refuses("a chunk past the capacity", &[1; 4])?;
        pair.feed(&[2, 1])?;
        pair.refuses("a token past the capacity", &[1])
    }
}

fn model() -> Case {
    Case::new("model", Llama { biases: true, head_norms: true, ..Llama::ODD }.program())
}
