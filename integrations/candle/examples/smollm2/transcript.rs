//! Prints answers in order as they grow. Later ones are computed meanwhile, and wait to be shown.

use std::io::Write;

use anyhow::{Result, anyhow};
use tokenizers::Tokenizer;

use crate::engine::Event;

pub struct Transcript<'a> {
    tokenizer: &'a Tokenizer,
    prompts: &'a [String],
    answers: Vec<Answer>,
    /// The answer that is being printed.
    current: usize,
    /// How many bytes of it have been, once its prompt has.
    printed: Option<usize>,
}

#[derive(Clone, Default)]
struct Answer {
    tokens: Vec<u32>,
    has_ended: bool,
}

impl<'a> Transcript<'a> {
    pub fn new(tokenizer: &'a Tokenizer, prompts: &'a [String]) -> Self {
        let answers = vec![Answer::default(); prompts.len()];
        Self { tokenizer, prompts, answers, current: 0, printed: None }
    }

    pub fn extend(&mut self, events: Vec<Event>) {
        for Event { request, token, is_last } in events {
            self.answers[request].tokens.push(token);
            self.answers[request].has_ended = is_last;
        }
    }

    pub fn tokens(&self) -> Vec<&[u32]> {
        self.answers.iter().map(|answer| answer.tokens.as_slice()).collect()
    }

    /// Prints what is new.
    pub fn stream(&mut self, out: &mut impl Write) -> Result<()> {
        while let Some(answer) = self.answers.get(self.current) {
            if self.printed.is_none() {
                writeln!(out, "> {}", self.prompts[self.current])?;
            }
            let text =
                self.tokenizer.decode(&answer.tokens, true).map_err(|error| anyhow!(error))?;
            let new = text.get(self.printed.unwrap_or(0)..).unwrap_or_default();
            if !answer.has_ended {
                // A token may end within a character, which the next one completes.
                let whole = new.trim_end_matches(char::REPLACEMENT_CHARACTER);
                write!(out, "{whole}")?;
                *self.printed.get_or_insert(0) += whole.len();
                break;
            }
            writeln!(out, "{new}\n")?;
            (self.current, self.printed) = (self.current + 1, None);
        }
        Ok(out.flush()?)
    }
}
