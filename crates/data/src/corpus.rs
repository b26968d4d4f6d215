//! The tokens of one split.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anetrain_text::Tokenizer;
use xxhash_rust::xxh3::Xxh3;

use crate::judgement::Judgement;
use crate::storage::{Spool, Storage, blocks_of};
use crate::{Error, ReadOptions, Result};

/// Either one stream, which is cut into windows, or separate examples, which are packed into rows.
#[derive(Debug)]
pub struct Corpus {
    /// The file or folder that it came from.
    pub(crate) path: PathBuf,
    /// Bytes in an id: 1, 2 or 4.
    pub(crate) width: u64,
    pub(crate) ids: Storage,
    /// For examples, a byte for each token: 1 if it trains. A stream has none.
    pub(crate) marks: Option<Storage>,
    /// Where each example, or each file of a stream, ends. Ascending, and the last is the length.
    pub(crate) ends: Vec<u64>,
    /// For preference data, one for each example. Other data has none.
    pub(crate) judgements: Vec<Judgement>,
}

impl Corpus {
    /// The number of tokens.
    pub fn tokens(&self) -> u64 {
        self.ids.len() / self.width
    }

    /// Whether it is one stream rather than separate examples.
    pub fn is_stream(&self) -> bool {
        self.marks.is_none()
    }

    /// The tokens of each example, or of each file of a stream.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = Range<u64>> + DoubleEndedIterator {
        (0..self.ends.len()).map(|index| self.example(index))
    }

    pub(crate) fn example(&self, index: usize) -> Range<u64> {
        index.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[index]
    }

    /// `tokens` in consecutive parts that are small enough to read at once.
    pub fn blocks(tokens: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        blocks_of(tokens)
    }

    /// The ids of these tokens.
    pub fn ids(&self, tokens: Range<u64>) -> Result<Vec<u32>> {
        let bytes = self.ids.read(tokens.start * self.width..tokens.end * self.width)?;
        Ok(match self.width {
            1 => bytes.into_iter().map(u32::from).collect(),
            2 => bytes.as_chunks().0.iter().map(|&id| u16::from_le_bytes(id).into()).collect(),
            _ => bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id)).collect(),
        })
    }

    /// Whether each of these tokens is a target. Nothing predicts the first of a stream or example.
    pub fn trained(&self, tokens: Range<u64>) -> Result<Vec<bool>> {
        match &self.marks {
            Some(marks) => Ok(marks.read(tokens)?.into_iter().map(|mark| mark != 0).collect()),
            None => Ok(tokens.map(|position| position > 0).collect()),
        }
    }

    /// How many of these tokens are targets.
    pub fn count_trained(&self, tokens: Range<u64>) -> Result<u64> {
        let count = |block| Ok(self.trained(block)?.into_iter().map(u64::from).sum::<u64>());
        blocks_of(tokens).map(count).sum()
    }

    /// Fails at the first id that the model cannot take.
    pub(crate) fn check_ids(
        &self,
        options: &ReadOptions,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<()> {
        if options.vocabulary as u64 >= 1 << (8 * self.width) {
            return Ok(());
        }
        blocks_of(0..self.tokens()).try_for_each(|block| {
            let checked = options.check_ids(&self.ids(block.clone())?, block.start, tokenizer);
            checked.map_err(|cause| Error::file(&self.path, cause))
        })
    }

    /// The ids that occur in it, ascending. All are below `bound`.
    pub(crate) fn distinct_ids(&self, bound: usize) -> Result<Vec<u32>> {
        let mut occurs = vec![false; bound];
        for block in blocks_of(0..self.tokens()) {
            self.ids(block)?.into_iter().for_each(|id| occurs[id as usize] = true);
        }
        Ok((0..).zip(occurs).filter(|(_, occurs)| *occurs).map(|(id, _)| id).collect())
    }

    /// A hash of one example's ids, which its duplicates share.
    pub(crate) fn example_hash(&self, index: usize) -> Result<u64> {
        let mut hash = Xxh3::new();
        for block in blocks_of(self.example(index)) {
            hash.update(bytemuck::cast_slice(&self.ids(block)?));
        }
        Ok(hash.digest())
    }

    /// Adds all that batches depend on to `hash`. The width of the ids is not part of that.
    pub(crate) fn hash(&self, hash: &mut Xxh3) -> Result<()> {
        hash.update(&self.tokens().to_le_bytes());
        for block in blocks_of(0..self.tokens()) {
            hash.update(bytemuck::cast_slice(&self.ids(block)?));
        }
        if let Some(marks) = &self.marks {
            hash.update(bytemuck::cast_slice(&self.ends));
            marks.blocks().try_for_each(|block| block.map(|bytes| hash.update(&bytes)))?;
        }
        for judgement in &self.judgements {
            hash.update(&match *judgement {
                Judgement::Pair(tokens) => tokens.to_le_bytes(),
                Judgement::Label(is_good) => u32::from(is_good).to_le_bytes(),
            });
        }
        Ok(())
    }
}

/// A [`Corpus`] that is being written.
pub(crate) struct Builder {
    width: u64,
    ids: Spool,
    marks: Option<Spool>,
    ends: Vec<u64>,
    /// The caller adds one for each example of preference data.
    pub judgements: Vec<Judgement>,
    tokens: u64,
    last: Option<u32>,
}

impl Builder {
    /// Takes ids below `vocabulary`.
    pub fn new(vocabulary: usize, stream: bool) -> Self {
        let width = [1, 2].into_iter().find(|width| vocabulary <= 1 << (8 * width)).unwrap_or(4);
        let marks = (!stream).then(Spool::default);
        Self {
            width,
            ids: Spool::default(),
            marks,
            ends: Vec::new(),
            judgements: Vec::new(),
            tokens: 0,
            last: None,
        }
    }

    /// Tokens in the open example.
    pub fn position(&self) -> u64 {
        self.tokens - self.ends.last().unwrap_or(&0)
    }

    /// The last token of the open example.
    pub fn last(&self) -> Option<u32> {
        self.last
    }

    /// Adds to the open example. Without `trained`, every token trains.
    pub fn extend(&mut self, ids: &[u32], trained: Option<&[bool]>) -> Result<()> {
        let bytes: Vec<u8> = match self.width {
            1 => ids.iter().map(|&id| id as u8).collect(),
            2 => ids.iter().flat_map(|&id| (id as u16).to_le_bytes()).collect(),
            _ => ids.iter().flat_map(|&id| id.to_le_bytes()).collect(),
        };
        self.ids.append(&bytes)?;
        let opens = self.position() == 0;
        if let Some(marks) = &mut self.marks {
            let mut bytes = match trained {
                Some(trained) => trained.iter().map(|&trains| u8::from(trains)).collect(),
                None => vec![1; ids.len()],
            };
            if let Some(first) = bytes.first_mut().filter(|_| opens) {
                *first = 0;
            }
            marks.append(&bytes)?;
        }
        self.tokens += ids.len() as u64;
        self.last = ids.last().copied().or(self.last);
        Ok(())
    }

    /// Closes the open example, unless it is empty.
    pub fn end_example(&mut self) {
        if self.last.take().is_some() {
            self.ends.push(self.tokens);
        }
    }

    /// Adds every example of `other`.
    pub fn append(&mut self, other: &Corpus) -> Result<()> {
        for example in other.examples() {
            for block in blocks_of(example) {
                let trained = other.marks.as_ref().map(|_| other.trained(block.clone()));
                self.extend(&other.ids(block)?, trained.transpose()?.as_deref())?;
            }
            self.end_example();
        }
        Ok(())
    }

    pub fn finish(self, path: &Path) -> Result<Corpus> {
        let (ids, marks) = (self.ids.finish()?, self.marks.map(Spool::finish).transpose()?);
        Ok(Corpus {
            path: path.to_owned(),
            width: self.width,
            ids,
            marks,
            ends: self.ends,
            judgements: self.judgements,
        })
    }
}
