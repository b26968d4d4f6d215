//! Any number of examples, laid into the rows of as few batches as their order allows.

use std::ops::Range;

use anetrain::Batch;

/// A prompt and its answer, whose tokens are the targets.
pub struct Example {
    pub prompt: Vec<u32>,
    pub answer: Vec<u32>,
}

pub struct Packed {
    pub batch: Batch,
    /// For each of its examples in turn, the places whose targets are the answer.
    pub answers: Vec<Range<usize>>,
}

/// Examples share a row without seeing each other, since each starts again at position 0.
pub fn pack(examples: &[Example], (rows, seq): (usize, usize)) -> Result<Vec<Packed>, String> {
    let (mut all, mut next): (Vec<Packed>, _) = (Vec::new(), rows * seq);
    for (index, Example { prompt, answer }) in examples.iter().enumerate() {
        if prompt.is_empty() || answer.is_empty() {
            return Err(format!(
                "example {index} needs a token in its prompt and one in its answer"
            ));
        }
        let inputs = prompt.len() + answer.len() - 1;
        if inputs > seq {
            return Err(format!(
                "example {index} needs a row of {inputs} tokens, and the session's have {seq}; raise seq"
            ));
        }
        if next % seq + inputs > seq {
            next = next.next_multiple_of(seq);
        }
        if next == rows * seq {
            all.push(Packed { batch: Batch::padding(rows * seq), answers: Vec::new() });
            next = 0;
        }
        let Packed { batch, answers } = all.last_mut().expect("one was just made");
        for (position, &token) in prompt.iter().chain(answer).take(inputs).enumerate() {
            (batch.tokens[next + position], batch.positions[next + position]) =
                (token, position as u32);
        }
        next += inputs;
        batch.targets[next - answer.len()..next].copy_from_slice(answer);
        answers.push(next - answer.len()..next);
    }
    Ok(all)
}
