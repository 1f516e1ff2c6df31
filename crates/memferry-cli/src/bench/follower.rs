//! The second process. During a get or put it sits in a read of the control channel.

use anyhow::{Context, Result};
use memferry::{Endpoint, Event, Worker};
use serde_json::{Value, json};

use super::case::Test;
use super::control::{Control, Order};
use super::fixture::Fixture;
use super::messages::Player;

#[derive(Default)]
struct Follower {
    fixture: Option<Fixture>,
    peer: Option<Endpoint>,
    worker: Option<Worker>,
}

pub(super) fn serve(mut control: Control) -> Result<()> {
    let mut follower = Follower::default();
    while let Some(order) = control.receive()? {
        let play = if let Order::Play { rounds, messages } = order { Some((rounds, messages)) } else { None };
        control.send(&follower.obey(order).map_err(|error| format!("{error:#}")))?;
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
            Order::Begin { cpu } => {
                super::pin(cpu)?;
                json!(self.worker.insert(Worker::new()?).address())
            }
            Order::Prepare { case, seed } => {
                let worker = self.worker.as_ref().context("there is no worker")?;
                let joined = |event| if let Event::Joined(peer) = event { Some(peer) } else { None };
                self.peer = self.peer.take().or_else(|| worker.events().into_iter().find_map(joined));
                self.fixture = None;
                let fixture = self.fixture.insert(Fixture::new(worker, case, false, seed)?);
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
        let ((worker, peer), fixture) = self
            .worker
            .as_ref()
            .zip(self.peer.as_ref())
            .zip(self.fixture.as_ref())
            .context("no case is prepared")?;
        let player = Player { worker, peer };
        for _ in 0..rounds {
            match fixture.case.test {
                Test::Latency => player.pong(fixture.source()?, fixture.destination()?, messages)?,
                _ => player.drain(fixture.destination()?, messages)?,
            }
        }
        Ok(())
    }
}
