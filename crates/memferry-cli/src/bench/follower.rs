//! The second process. During a get or put it sits in a read of the control channel.

use anyhow::{Context, Result};
use serde_json::{Value, json};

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
            Order::Prepare { case, seed, key } => {
                self.fixture = None;
                let fixture = self.fixture.insert(Fixture::new(&self.control.worker, case, false, seed)?);
                fixture.theirs = key.map(|key| self.control.peer.open(&key)).transpose()?;
                json!(fixture.key())
            }
            Order::Poison => json!(destination.map(|area| area.poison()).transpose()?),
            Order::Play { .. } => json!(self.player()?.get_ready()?),
            Order::Check(expectation) => {
                json!(destination.context("this side receives nothing")?.holds(expectation)?)
            }
        })
    }

    fn player(&self) -> Result<Player<'_>> {
        Ok(Player::new(&self.control, self.fixture.as_ref().context("no case is prepared")?))
    }

    fn play(&self, rounds: u64, messages: u64) -> Result<()> {
        let player = self.player()?;
        (0..rounds).try_for_each(|_| player.follow(messages))
    }
}
