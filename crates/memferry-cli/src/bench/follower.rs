//! The second process. During a get or put it sits in a read of the control channel.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::case::Test;
use super::control::{Control, Order};
use super::fixture::Fixture;
use super::messages::Player;

struct Follower {
    fixture: Option<Fixture>,
    control: Control,
}

pub(super) fn serve(control: Control) -> Result<()> {
    let mut follower = Follower { fixture: None, control };
    while let Some(order) = follower.control.receive()? {
        let play = if let Order::Play { rounds, messages } = order { Some((rounds, messages)) } else { None };
        let answer = follower.obey(order).map_err(|error| format!("{error:#}"));
        follower.control.send(&answer)?;
        if let Some((rounds, messages)) = play {
            follower.play(rounds, messages)?;
        }
    }
    Ok(())
}

impl Follower {
    fn obey(&mut self, order: Order) -> Result<Value> {
        let destination = self.fixture.as_ref().and_then(|fixture| fixture.destination.as_ref());
        Ok(match order {
            Order::Pin { cpu } => json!(super::pin(cpu)?),
            Order::Prepare { case, seed } => {
                self.fixture = None;
                let fixture = self.fixture.insert(Fixture::new(&self.control.worker, case, false, seed)?);
                json!(fixture.pool.as_ref().map(|pool| pool.key()))
            }
            Order::Poison => json!(destination.map(|area| area.poison()).transpose()?),
            Order::Play { .. } => Value::Null,
            Order::Check(expectation) => {
                json!(destination.context("this side receives nothing")?.holds(expectation)?)
            }
        })
    }

    fn play(&self, rounds: u64, messages: u64) -> Result<()> {
        let fixture = self.fixture.as_ref().context("no case is prepared")?;
        let player = Player { worker: &self.control.worker, peer: &self.control.peer };
        for _ in 0..rounds {
            match fixture.case.test {
                Test::Latency => player.pong(fixture.source()?, fixture.destination()?, messages)?,
                _ => player.drain(fixture.destination()?, messages)?,
            }
        }
        Ok(())
    }
}
