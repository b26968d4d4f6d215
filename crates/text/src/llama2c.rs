//! llama2.c's tokenizer: SentencePiece pieces with merge scores, and bytes as the fallback.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};
use std::ops::Range;

use serde_json::{Map, Value, json};

pub const START: u32 = 1;
pub const END: u32 = 2;
pub const START_MARKER: &str = "<s>";
pub const END_MARKER: &str = "</s>";
/// Byte `b` has id `b + FIRST_BYTE`.
const FIRST_BYTE: usize = 3;
/// The first piece that is plain text.
const FIRST_TEXT: usize = FIRST_BYTE + 256;
/// Llama 2's longest piece has 27 bytes.
const MAX_PIECE_BYTES: usize = 1024;
const MAX_PIECES: usize = 1 << 21;

pub struct Llama2c {
    /// The file that it was read from.
    pub file: Vec<u8>,
    pieces: Vec<String>,
    pub scores: Vec<f32>,
    /// The id of each text piece, and the rank of its score: 0 merges first, equal scores tie.
    ranked: HashMap<String, (u32, u32)>,
    /// Characters that stand side by side in some piece. No merge crosses any other pair.
    joinable: HashSet<(char, char)>,
}

impl Llama2c {
    /// Reads a file, or says what is wrong with it.
    pub fn parse(file: Vec<u8>) -> Result<Self, String> {
        let (pieces, scores) = read_pieces(&file)?;
        let has_bytes = pieces.len() >= FIRST_TEXT
            && (0..256).all(|byte| pieces[FIRST_BYTE + byte] == format!("<0x{byte:02X}>"));
        if !has_bytes {
            return Err("ids 3 to 258 are not the bytes <0x00> to <0xFF>".into());
        }
        let mut by_score = scores[FIRST_TEXT..].to_vec();
        by_score.sort_by(|a, b| b.total_cmp(a));
        let (mut ranked, mut joinable) = (HashMap::new(), HashSet::new());
        for (id, piece) in pieces.iter().enumerate().skip(FIRST_TEXT) {
            let rank = by_score.partition_point(|&score| score > scores[id]);
            if let Some((first, _)) = ranked.insert(piece.clone(), (id as u32, rank as u32)) {
                return Err(format!("ids {first} and {id} are the same piece, {piece:?}"));
            }
            joinable.extend(piece.chars().zip(piece.chars().skip(1)));
        }
        Ok(Self { file, pieces, scores, ranked, joinable })
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    /// Encodes as llama2.c does, except that `<s>` and `</s>` are the start and end tokens, as they
    /// are in a `tokenizer.json`.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let (mut ids, mut known_words) = (Vec::new(), HashMap::new());
        for (index, document) in text.split(START_MARKER).enumerate() {
            ids.extend((index > 0).then_some(START));
            for (index, part) in document.split(END_MARKER).enumerate() {
                ids.extend((index > 0).then_some(END));
                if !part.is_empty() {
                    self.encode_words(&format!(" {part}"), &mut known_words, &mut ids);
                }
            }
        }
        ids
    }

    /// Cuts `text` wherever no merge can cross, and merges each distinct word once.
    fn encode_words(&self, text: &str, known: &mut HashMap<String, Vec<u32>>, ids: &mut Vec<u32>) {
        let pairs = text.chars().zip(text.char_indices().skip(1));
        let cuts = pairs.filter(|&(left, (_, right))| !self.joinable.contains(&(left, right)));
        let mut start = 0;
        for end in cuts.map(|(_, (at, _))| at).chain([text.len()]) {
            let word = &text[start..end];
            match known.get(word) {
                Some(merged) => ids.extend(merged),
                None => ids.extend(&*known.entry(word.into()).or_insert(self.merge(word))),
            }
            start = end;
        }
    }

    /// Keeps joining the neighbours that make the best piece, the leftmost on a tie.
    fn merge(&self, word: &str) -> Vec<u32> {
        // A symbol is known by the byte where it starts. One that has been absorbed ends at 0.
        let (mut ends, mut before) = (vec![0; word.len() + 1], vec![0; word.len() + 1]);
        for (at, character) in word.char_indices() {
            ends[at] = at + character.len_utf8();
            before[ends[at]] = at;
        }
        let piece = |range: Range<usize>| self.ranked.get(&word[range]);
        let pair = |left: usize, ends: &[usize]| {
            let (middle, end) = (ends[left], ends[ends[left]]);
            // A character with no piece becomes bytes, which never merge.
            (end > 0 && piece(left..middle).is_some() && piece(middle..end).is_some())
                .then(|| piece(left..end).map(|&(_, rank)| Reverse((rank, left, middle, end))))?
        };
        let mut queue: BinaryHeap<_> =
            word.char_indices().filter_map(|(at, _)| pair(at, &ends)).collect();
        while let Some(Reverse((_, left, middle, end))) = queue.pop() {
            if ends[left] == middle && ends[middle] == end {
                (ends[left], ends[middle], before[end]) = (end, 0, left);
                queue.extend(pair(left, &ends));
                queue.extend((left > 0).then(|| pair(before[left], &ends)).flatten());
            }
        }
        let (mut ids, mut at) = (Vec::new(), 0);
        while at < word.len() {
            match piece(at..ends[at]) {
                Some(&(id, _)) => ids.push(id),
                None => {
                    let bytes = word[at..ends[at]].bytes();
                    ids.extend(bytes.map(|byte| u32::from(byte) + FIRST_BYTE as u32));
                }
            }
            at = ends[at];
        }
        ids
    }

    /// The bytes that `id` stands for. A text's first token drops the space that encoding adds.
    pub fn bytes_of(&self, id: u32, first: bool) -> Vec<u8> {
        let id = id as usize;
        match self.pieces.get(id) {
            None => Vec::new(),
            Some(piece) if id < FIRST_BYTE => piece.trim().into(),
            Some(_) if id < FIRST_TEXT => vec![(id - FIRST_BYTE) as u8],
            Some(piece) => piece.strip_prefix(' ').filter(|_| first).unwrap_or(piece).into(),
        }
    }

    /// Each piece as a `tokenizer.json` spells it.
    pub fn spelt_pieces(&self) -> impl Iterator<Item = String> {
        let markers = ["<unk>", START_MARKER, END_MARKER].map(String::from);
        markers.into_iter().chain(self.pieces[FIRST_BYTE..].iter().map(|piece| spell(piece)))
    }

    /// A `tokenizer.json` that gives the same ids.
    pub fn tokenizer_json(&self) -> String {
        let vocab: Map<String, Value> = self.spelt_pieces().zip((0..).map(Value::from)).collect();
        let marker = |id: u32, content: &str| {
            json!({
                "id": id, "content": content, "single_word": false, "lstrip": false,
                "rstrip": false, "normalized": false, "special": true,
            })
        };
        let replace = |from: &str, to: &str| {
            let pattern = json!({ "String": from });
            json!({ "type": "Replace", "pattern": pattern, "content": to })
        };
        let start = json!({ "SpecialToken": { "id": START_MARKER, "type_id": 0 } });
        let text = |id: &str| json!({ "Sequence": { "id": id, "type_id": 0 } });
        json!({
            "version": "1.0", "truncation": null, "padding": null,
            "added_tokens": [marker(START, START_MARKER), marker(END, END_MARKER)],
            "normalizer": { "type": "Sequence", "normalizers": [
                { "type": "Prepend", "prepend": "▁" }, replace(" ", "▁"),
            ] },
            "pre_tokenizer": null,
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [start, text("A")],
                "pair": [start, text("A"), start, text("B")],
                "special_tokens": {
                    START_MARKER: { "id": START_MARKER, "ids": [START], "tokens": [START_MARKER] },
                },
            },
            "decoder": { "type": "Sequence", "decoders": [
                replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" },
                { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
            ] },
            "model": {
                "type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
                "vocab": vocab, "merges": self.merges(),
            },
        })
        .to_string()
    }

    /// Every way to make a piece from two others, best first. Among equal scores, which the runs
    /// of spaces have, a longer left side goes first: that is what "leftmost" comes to.
    fn merges(&self) -> Vec<[String; 2]> {
        let mut merges = Vec::new();
        for (piece, &(id, rank)) in &self.ranked {
            let halves = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
            for (left, right) in halves {
                if self.ranked.contains_key(left) && self.ranked.contains_key(right) {
                    merges.push((rank, Reverse(left.len()), id, [spell(left), spell(right)]));
                }
            }
        }
        merges.sort_unstable();
        merges.into_iter().map(|(.., halves)| halves).collect()
    }
}

fn spell(piece: &str) -> String {
    piece.replace(' ', "▁")
}

/// The file is a u32 that nothing needs, then for each id an f32 score, a u32 length and the text.
fn read_pieces(file: &[u8]) -> Result<(Vec<String>, Vec<f32>), String> {
    let mut rest = file.get(4..).ok_or("it is shorter than its header")?;
    let (mut pieces, mut scores) = (Vec::new(), Vec::new());
    while !rest.is_empty() {
        let id = pieces.len();
        let cut_short = || format!("it ends inside piece {id}");
        let (score, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let (length, after) = after.split_first_chunk().ok_or_else(cut_short)?;
        let (score, length) = (f32::from_le_bytes(*score), u32::from_le_bytes(*length) as usize);
        if length > MAX_PIECE_BYTES {
            return Err(format!("piece {id} has {length} bytes; the limit is {MAX_PIECE_BYTES}"));
        }
        if id == MAX_PIECES {
            return Err(format!("it has more than {MAX_PIECES} pieces"));
        }
        if score.is_nan() {
            return Err(format!("the score of piece {id} is not a number"));
        }
        let (piece, after) = after.split_at_checked(length).ok_or_else(cut_short)?;
        let piece = str::from_utf8(piece).map_err(|_| format!("piece {id} is not UTF-8"))?;
        pieces.push(piece.to_owned());
        scores.push(score);
        rest = after;
    }
    Ok((pieces, scores))
}
