//! Prints answers in order as they grow. Later ones are computed meanwhile, and wait to be shown.

use std::io::{self, Write};

use anyhow::{Result, anyhow};
use tokenizers::Tokenizer;

use crate::engine::Answer;

#[derive(Default)]
pub struct Transcript {
    /// The answer that is being printed.
    current: usize,
    /// How many bytes of it have been, once its prompt has.
    printed: Option<usize>,
}

impl Transcript {
    /// Prints what is new. All `prompts` have the same number of `answers`.
    pub fn stream(
        &mut self,
        tokenizer: &Tokenizer,
        prompts: &[String],
        answers: &[Answer],
    ) -> Result<()> {
        let mut out = io::stdout().lock();
        while let Some(answer) = answers.get(self.current) {
            if self.printed.is_none() {
                writeln!(out, "> {}", prompts[self.current * prompts.len() / answers.len()])?;
            }
            let text = tokenizer.decode(&answer.tokens, true).map_err(|error| anyhow!(error))?;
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
