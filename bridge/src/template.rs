use std::ffi::{c_char, CString};
use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Value, ValueKind};
use minijinja::{escape_formatter, filters, Environment, Error, ErrorKind, State};

use crate::{python, Bytes, Output, Result};

type FormatTime = extern "C" fn(*const c_char, *mut u8, usize) -> usize;

const NAME: &str = "template";

/// Far larger than any context window. src/text/template.cpp matches on the text of the error message.
const MOST_BYTES: usize = 128 << 20;

pub fn check_length(bytes: usize) -> std::result::Result<(), Error> {
    if bytes <= MOST_BYTES {
        return Ok(());
    }
    let cause = format!("it writes more than the limit of {MOST_BYTES} bytes");
    Err(Error::new(ErrorKind::InvalidOperation, cause))
}

#[derive(Default)]
struct Bounded {
    bytes: Vec<u8>,
    offered: usize,
}

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.offered += bytes.len();
        check_length(self.offered).map_err(io::Error::other)?;
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Jinja as `transformers` sets it up.
fn environment(source: String, max_steps: u64, format_time: FormatTime) -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_debug(false);
    jinja.set_fuel(Some(max_steps));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.set_formatter(|out, state, value| match python::text(value) {
        Some(text) => Ok(out.write_str(&text)?),
        None => escape_formatter(out, state, value),
    });
    jinja.add_filter("string", |state: &State, value: &Value| match python::text(value) {
        Some(text) => Ok(Value::from(text)),
        None => filters::string(state, value),
    });
    jinja.add_filter("tojson", python::to_json);
    jinja.add_test("number", |value: &Value| value.is_number() || python::is_spelled_float(value));
    jinja.add_test("float", |value: &Value| {
        value.is_number() && !value.is_integer() || python::is_spelled_float(value)
    });
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(value.kind(), Iterable | Map | Seq | String | Undefined)
    });
    jinja.add_function("raise_exception", |message: String| {
        Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message))
    });
    jinja.add_function("strftime_now", move |format: String| {
        let mut buffer = [0; 256];
        let format = CString::new(format).unwrap_or_default();
        let size = format_time(format.as_ptr(), buffer.as_mut_ptr(), buffer.len());
        String::from_utf8_lossy(&buffer[..size]).into_owned()
    });
    jinja.add_template_owned(NAME, source)?;
    Ok(jinja)
}

#[no_mangle]
unsafe extern "C" fn sluice_template_new(
    source: Bytes,
    max_steps: u64,
    format_time: FormatTime,
    out: Output,
) -> Option<Box<Environment<'static>>> {
    out.create(|| environment(source.text().into_owned(), max_steps, format_time))
}

#[no_mangle]
extern "C" fn sluice_template_free(_: Option<Box<Environment<'static>>>) {}

#[no_mangle]
unsafe extern "C" fn sluice_template_render(
    jinja: &Environment<'static>,
    context: Bytes,
    out: Output,
) -> bool {
    out.reply(|| {
        let context = python::from_json(serde_json::from_str(&context.text())?);
        let mut text = Bounded::default();
        let rendered = jinja.get_template(NAME)?.render_captured_to(context, &mut text).map(drop);
        check_length(text.offered).and(rendered)?;
        Ok(text.bytes)
    })
}
