//! `ferrow doctor`: what works on this machine, and what to do about the rest.

mod limits;
mod transports;

use anyhow::Result;
use serde::Serialize;

use crate::failure::describe;
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    Ok,
    /// It is there, and could not be tried.
    Found,
    /// It may hold some users back.
    Low,
    Missing,
}

#[derive(Serialize)]
struct Finding {
    subject: String,
    state: State,
    detail: String,
    help: Option<String>,
}

impl Finding {
    fn new(subject: &str, state: State, detail: impl ToString) -> Self {
        Self { subject: subject.into(), state, detail: detail.to_string(), help: None }
    }

    /// `Ok` with its detail, or `Missing` with its error and `help`.
    fn of(subject: &str, result: Result<impl ToString>, help: &str) -> Self {
        match result {
            Ok(detail) => Self::new(subject, State::Ok, detail),
            Err(error) => Self::new(subject, State::Missing, describe(&error)).help(help),
        }
    }

    fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }
}

impl Doctor {
    /// A missing part is a finding, not a failure: few machines have them all.
    pub(crate) fn run(self) -> Result<()> {
        let mut findings = transports::sockets();
        findings.push(transports::encryption());
        findings.extend(transports::fabrics());
        findings.extend(limits::all());
        if self.json {
            return output::print(serde_json::to_string(&findings)?);
        }
        output::table(findings.into_iter().flat_map(|Finding { subject, state, detail, help }| {
            let state = ["ok", "found", "low", "missing"][state as usize];
            let help = help.map(|help| [String::new(), String::new(), format!("help: {help}")]);
            [[subject, state.into(), detail]].into_iter().chain(help)
        }))
    }
}
