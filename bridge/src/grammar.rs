use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};

use crate::{or_on_panic, slice, tokenizer, Bytes, Output, Result};

struct Vocabulary {
    tokenizer: tokenizer::Shared,
    trie: TokTrie,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Uses the tokenizer's own tokens if they decode to the same bytes: some tokenizers add a space or
    /// normalise.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        let encoding =
            std::str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode_fast(text, false).ok());
        match encoding {
            Some(encoding) if self.trie.decode_raw(encoding.get_ids()) == bytes => {
                encoding.get_ids().to_vec()
            }
            _ => self.trie.greedy_tokenize(bytes),
        }
    }
}

fn factory(tokenizer: &tokenizer::Shared, mut tokens: Vec<Vec<u8>>) -> Result<ParserFactory> {
    // The end token is one past the vocabulary: the caller decides which real tokens may end a text.
    let end = u32::try_from(tokens.len())?;
    tokens.push(b"\xFF<end>".to_vec());
    let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &tokens);
    let vocabulary: TokEnv = Arc::new(Vocabulary { tokenizer: tokenizer.clone(), trie });
    // llguidance's slicer allows whole classes of tokens inside a string without walking the trie. Its
    // default slices include `<`, which ends a string in many tool call formats, so these leave it out.
    let plain = r#"[^<"\\\x00-\x1F\x7F]"#;
    let slices = [format!("{plain}{{1,10}}"), format!("{plain}{{1,30}}"), format!("{plain}+")];
    let mut factory = ParserFactory::new(&vocabulary, Default::default(), &slices)?;
    let limits = factory.quiet().limits_mut();
    limits.verbose_errors = false;
    // The first bitmask for a string with `maxLength` builds a lexer state for every possible token length.
    limits.step_lexer_fuel = 1_000_000;
    Ok(factory)
}

/// llguidance resolves references recursively with no depth limit, so the stack it needs grows with the
/// grammar's size. Untouched stack pages cost no memory.
fn with_stack_for<T: Send>(definition_bytes: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    const LEAST_BYTES: usize = 8 << 20;
    const BYTES_FOR_EACH: usize = 1024;
    let builder = thread::Builder::new().stack_size(LEAST_BYTES + BYTES_FOR_EACH * definition_bytes);
    thread::scope(|scope| {
        let compiler = builder.spawn_scoped(scope, work).map_err(|_| "it is too large to compile")?;
        compiler.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

fn accept(matcher: &mut Matcher, ids: &[TokenId]) -> bool {
    matcher.try_consume_tokens(ids).map_or(true, |count| count == ids.len())
}

#[no_mangle]
unsafe extern "C" fn sluice_grammars_new(
    tokenizer: &tokenizer::Shared,
    tokens: *const Bytes,
    count: usize,
    out: Output,
) -> Option<Box<ParserFactory>> {
    // A first byte of 0xFF, which is never part of a text, would mean a special token to llguidance.
    let usable = |token: &[u8]| if token.starts_with(b"\xFF") { Vec::new() } else { token.to_vec() };
    out.create(|| factory(tokenizer, slice(tokens, count).iter().map(|token| usable(token.get())).collect()))
}

#[no_mangle]
extern "C" fn sluice_grammars_free(_: Option<Box<ParserFactory>>) {}

#[no_mangle]
unsafe extern "C" fn sluice_matcher_new(
    factory: &ParserFactory,
    kind: Bytes,
    definition: Bytes,
    out: Output,
) -> Option<Box<Matcher>> {
    let (kind, definition) = (kind.text(), definition.text());
    out.create(|| {
        with_stack_for(definition.len(), || {
            let grammar = TopLevelGrammar::from_tagged_str(&kind, &definition)?;
            let matcher = Matcher::new(Ok(factory.create_parser(grammar)?));
            matcher.get_error().map_or(Ok(matcher), |error| Err(error.into()))
        })
    })
}

#[no_mangle]
extern "C" fn sluice_matcher_clone(matcher: &Matcher, out: Output) -> Option<Box<Matcher>> {
    out.create(|| Ok(matcher.deep_clone()))
}

#[no_mangle]
extern "C" fn sluice_matcher_free(_: Option<Box<Matcher>>) {}

#[no_mangle]
unsafe extern "C" fn sluice_matcher_allow(
    matcher: &mut Matcher,
    mask: *mut u32,
    words: usize,
    out: Output,
) -> bool {
    let mask = std::slice::from_raw_parts_mut(mask, words);
    let work = || {
        let mut allowed = matcher.compute_mask_or_eos()?;
        allowed.disallow_token(matcher.tok_env()?.eos_token());
        mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word |= bits);
        Ok(())
    };
    out.guard(work).is_some()
}

#[no_mangle]
extern "C" fn sluice_matcher_accept_token(matcher: &mut Matcher, id: u32) -> bool {
    or_on_panic(false, || {
        let is_text =
            |vocabulary: TokEnv| id < vocabulary.eos_token() && !vocabulary.tok_trie().token(id).is_empty();
        matcher.is_error() || matcher.tok_env().is_ok_and(is_text) && accept(matcher, &[id])
    })
}

#[no_mangle]
unsafe extern "C" fn sluice_matcher_accept_bytes(matcher: &mut Matcher, bytes: Bytes) -> bool {
    or_on_panic(false, || {
        matcher.tok_env().is_ok_and(|vocabulary| accept(matcher, &vocabulary.tokenize_bytes(bytes.get())))
    })
}

#[no_mangle]
extern "C" fn sluice_matcher_may_end(matcher: &mut Matcher) -> bool {
    or_on_panic(false, || matcher.is_accepting().unwrap_or(false))
}

#[no_mangle]
extern "C" fn sluice_matcher_must_end(matcher: &Matcher) -> bool {
    matcher.is_stopped() && !matcher.is_error()
}
