use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use tokenizers::models::bpe::BPE;
use tokenizers::{
    AddedToken, Decoder, DecoderWrapper, Model, NormalizedString, Normalizer, NormalizerWrapper,
    OffsetReferential, OffsetType, PostProcessorWrapper, PreTokenizer, PreTokenizerWrapper, Token, Tokenizer,
    TokenizerImpl,
};

use crate::{or_on_panic, slice, Bytes, Output, Result};

pub type Shared = Arc<Tokenizer>;

const ADDED: u32 = 1 << 31;
const SPECIAL: u32 = 1 << 30;
const IGNORES_CONTEXT: u32 = 1 << 29;

fn load(json: &[u8]) -> Result<Tokenizer> {
    // Deserializing into the generic model wrapper copies the vocabulary twice more, doubling the time and
    // memory.
    type Bpe =
        TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
    let mut tokenizer = match serde_json::from_slice::<Bpe>(json) {
        Ok(bpe) => Tokenizer::from(bpe),
        Err(_) => Tokenizer::from_bytes(json)?,
    };
    tokenizer.with_truncation(None)?.with_padding(None);
    Ok(tokenizer)
}

fn id_bytes(ids: impl Iterator<Item = u32>) -> Vec<u8> {
    ids.flat_map(u32::to_ne_bytes).collect()
}

/// Tokenizes `text` with the model. If the merges produce an added token, it is split into single characters.
fn spell(tokenizer: &Tokenizer, text: &str) -> Result<Vec<Token>> {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let mut tokens = Vec::new();
    for token in tokenizer.get_model().tokenize(text)? {
        if added.contains_key(&token.id) && text.contains(&token.value) {
            for letter in token.value.chars() {
                tokens.extend(tokenizer.get_model().tokenize(&letter.to_string())?);
            }
        } else {
            tokens.push(token);
        }
    }
    Ok(tokens)
}

fn encode_marked(tokenizer: &Tokenizer, text: &str, mark: char) -> Result<Vec<u8>> {
    let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
    pieces.normalize(|piece| {
        let after_mark = Cell::new(false);
        piece.filter(|letter| after_mark.replace(letter == mark && !after_mark.get()) || letter != mark);
        Ok(())
    })?;
    if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
        pre_tokenizer.pre_tokenize(&mut pieces)?;
    }
    pieces.tokenize(|piece| spell(tokenizer, piece.get()))?;
    let splits = pieces.get_splits(OffsetReferential::Normalized, OffsetType::Byte);
    Ok(id_bytes(splits.into_iter().flat_map(|split| split.2.iter().flatten().map(|token| token.id))))
}

/// The printable letter that byte-level vocabularies write for each byte.
fn byte_level_alphabet() -> HashMap<char, u8> {
    let (printable, others): (Vec<u8>, Vec<u8>) =
        (0..=u8::MAX).partition(|byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..));
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(others)).collect()
}

/// Returns a function from a vocabulary entry to the bytes it detokenizes to in the middle of a text.
fn piece_reader(tokenizer: &Tokenizer) -> Result<impl Fn(String) -> Result<Vec<u8>> + '_> {
    let decoder = tokenizer.get_decoder();
    let description = serde_json::to_string(&decoder)?;
    let alphabet = description.contains("ByteLevel").then(byte_level_alphabet);
    let has_byte_tokens = description.contains("ByteFallback");
    let has_metaspace = description.contains('▁');
    Ok(move |piece: String| {
        if let Some(alphabet) = &alphabet {
            let bytes: Option<Vec<u8>> = piece.chars().map(|letter| alphabet.get(&letter).copied()).collect();
            return Ok(bytes.unwrap_or_else(|| piece.into_bytes()));
        }
        let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        Ok(match (digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()), decoder) {
            (Some(byte), _) if has_byte_tokens => vec![byte],
            _ if has_metaspace => piece.replace('▁', " ").into_bytes(),
            (_, Some(decoder)) => decoder.decode(vec!["a".into(), piece])?.bytes().skip(1).collect(),
            (_, None) => format!(" {piece}").into_bytes(),
        })
    })
}

fn added_flags(tokenizer: &Tokenizer, token: &AddedToken) -> Result<u32> {
    let mut normalized = NormalizedString::from(token.content.as_str());
    if let Some(normalizer) = tokenizer.get_normalizer().filter(|_| token.normalized) {
        normalizer.normalize(&mut normalized)?;
    }
    let ignores_context = !token.lstrip && !token.single_word && normalized.get() == token.content;
    Ok(ADDED | if token.special { SPECIAL } else { 0 } | if ignores_context { IGNORES_CONTEXT } else { 0 })
}

fn vocabulary(tokenizer: &Tokenizer) -> Result<Vec<u8>> {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
    let model = tokenizer.get_model();
    let read_piece = piece_reader(tokenizer)?;
    let added_end = added.keys().max().map_or(0, |id| id + 1);
    let mut pieces_left = model.get_vocab_size();
    let mut table = Vec::new();
    // Ids may have gaps, so the count of tokens does not say where they end.
    for id in 0..1 << 24 {
        if pieces_left == 0 && id >= added_end {
            return Ok(table);
        }
        let piece = model.id_to_token(id);
        pieces_left -= usize::from(piece.is_some());
        let (flags, bytes) = match (added.get(&id), piece) {
            (Some(token), _) if token.content.is_ascii() => {
                (added_flags(tokenizer, token)?, token.content.clone().into_bytes())
            }
            (Some(token), _) => (added_flags(tokenizer, token)?, read_piece(token.content.clone())?),
            (None, Some(piece)) => (0, read_piece(piece)?),
            (None, None) => (0, Vec::new()),
        };
        table.extend((flags | u32::try_from(bytes.len())?).to_ne_bytes());
        table.extend(bytes);
    }
    Err("its token ids are repeated or too high".into())
}

#[no_mangle]
unsafe extern "C" fn sluice_tokenizer_new(json: Bytes, out: Output) -> Option<Box<Shared>> {
    out.create(|| Ok(Arc::new(load(json.get())?)))
}

#[no_mangle]
extern "C" fn sluice_tokenizer_free(_: Option<Box<Shared>>) {}

#[no_mangle]
unsafe extern "C" fn sluice_tokenizer_encode(
    tokenizer: &Shared,
    text: Bytes,
    special: bool,
    out: Output,
) -> bool {
    out.reply(|| Ok(id_bytes(tokenizer.encode_fast(text.text(), special)?.get_ids().iter().copied())))
}

#[no_mangle]
unsafe extern "C" fn sluice_tokenizer_offsets(
    tokenizer: &Shared,
    text: Bytes,
    special: bool,
    out: Output,
) -> bool {
    out.reply(|| {
        let encoding = tokenizer.encode_char_offsets(text.text(), special)?;
        Ok(id_bytes(encoding.get_offsets().iter().flat_map(|&(start, end)| [start as u32, end as u32])))
    })
}

#[no_mangle]
unsafe extern "C" fn sluice_tokenizer_encode_marked(
    tokenizer: &Shared,
    text: Bytes,
    mark: u32,
    out: Output,
) -> bool {
    out.reply(|| encode_marked(tokenizer, &text.text(), char::try_from(mark)?))
}

#[no_mangle]
unsafe extern "C" fn sluice_tokenizer_decode(
    tokenizer: &Shared,
    ids: *const u32,
    count: usize,
    skip_special_tokens: bool,
    out: Output,
) -> bool {
    out.reply(|| tokenizer.decode(slice(ids, count), skip_special_tokens))
}

#[no_mangle]
extern "C" fn sluice_tokenizer_piece(tokenizer: &Shared, id: u32, out: Output) -> bool {
    out.reply(|| Ok(tokenizer.id_to_token(id).unwrap_or_default()))
}

#[no_mangle]
unsafe extern "C" fn sluice_tokenizer_find(tokenizer: &Shared, piece: Bytes) -> i32 {
    or_on_panic(None, || tokenizer.token_to_id(&piece.text())).map_or(-1, |id| id as i32)
}

#[no_mangle]
extern "C" fn sluice_tokenizer_vocabulary(tokenizer: &Shared, out: Output) -> bool {
    out.reply(|| vocabulary(tokenizer))
}
