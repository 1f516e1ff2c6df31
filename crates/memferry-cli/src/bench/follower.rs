//! The second process of a benchmark. During a get or put it blocks in a read of the control channel.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::control::{Control, Instruction};
use super::fixture::Fixture;
use super::messages::MessageLoop;

struct Follower {
    fixture: Option<Fixture>,
    control: Control,
}

pub(super) fn serve(control: Control) -> Result<()> {
    let mut follower = Follower { fixture: None, control };
    while let Some(instruction) = follower.control.receive()? {
        let rounds_to_run = if let Instruction::Play { rounds, messages } = instruction {
            Some((rounds, messages))
        } else {
            None
        };
        let answer = follower.execute(instruction).map_err(|error| format!("{error:#}"));
        follower.control.send(&answer)?;
        if let Some((rounds, messages)) = rounds_to_run {
            follower.run_rounds(rounds, messages)?;
        }
    }
    Ok(())
}

impl Follower {
    fn execute(&mut self, instruction: Instruction) -> Result<Value> {
        let destination = self.fixture.as_ref().and_then(|fixture| fixture.destination.as_ref());
        Ok(match instruction {
            Instruction::Pin { cpu } => json!(super::pin(cpu)?),
            Instruction::Prepare { case, seed, key } => {
                self.fixture = None;
                let fixture = self.fixture.insert(Fixture::new(&self.control.worker, case, false, seed)?);
                fixture.theirs = key.map(|key| self.control.peer.open(&key)).transpose()?;
                json!(fixture.key())
            }
            Instruction::Poison => json!(destination.map(|buffer| buffer.poison()).transpose()?),
            Instruction::Play { .. } => json!(self.message_loop()?.poison_last_byte()?),
            Instruction::Check(expectation) => {
                json!(destination.context("this side receives nothing")?.holds(expectation)?)
            }
        })
    }

    fn message_loop(&self) -> Result<MessageLoop<'_>> {
        Ok(MessageLoop::new(&self.control, self.fixture.as_ref().context("no case is prepared")?))
    }

    fn run_rounds(&self, rounds: u64, messages: u64) -> Result<()> {
        let message_loop = self.message_loop()?;
        (0..rounds).try_for_each(|_| message_loop.follow(messages))
    }
}
