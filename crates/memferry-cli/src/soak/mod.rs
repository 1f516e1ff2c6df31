//! `memferry soak`. This process starts the members, introduces them, kills them, and keeps the score.

pub(crate) mod member;
mod operations;
mod score;
mod talk;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use self::score::Score;
use self::talk::{Card, PATIENCE, Report, now};
use crate::bench::parse_seconds;
use crate::link::{self, Link};
use crate::memory_kind::{Kind, name};
use crate::{Installation, output};

/// The first members are never killed, so that a leak has time to show.
const VETERANS: usize = 2;
const MAX_MEMBERS: usize = 64;

#[derive(Args)]
pub(crate) struct Options {
    /// How many run at a time. The first two are never killed.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u8).range(3..=MAX_MEMBERS as i64))]
    processes: u8,

    /// How long to go on.
    #[arg(long, default_value = "60", value_parser = parse_seconds)]
    seconds: Duration,

    /// The mean time between kills, in seconds.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_seconds)]
    kill_every: Duration,

    /// The kinds of memory, from which each buffer's is drawn.
    #[arg(
        long,
        value_name = "KINDS",
        value_delimiter = ',',
        ignore_case = true,
        default_value = "host,shared"
    )]
    memory: Vec<Kind>,

    /// The link between the processes [default: the best]
    #[arg(long, ignore_case = true)]
    link: Option<Link>,

    /// Chooses the operations and the kills. Their timing still varies.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// One life of a member. Dropping it kills it.
struct Life {
    child: Child,
    number: u64,
    card: Option<Card>,
    last_heard: Duration,
}

impl Life {
    fn introduce(&mut self, card: &Card) {
        // Its reader reports it if it has died.
        let line = serde_json::to_string(card).unwrap_or_default() + "\n";
        let _ = self.child.stdin.as_mut().map(|input| input.write_all(line.as_bytes()));
    }

    fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        self.kill();
    }
}

struct Soak<'a> {
    installation: &'a Installation,
    options: &'a Options,
    /// Each with the number of its life. `None` is the end of its output.
    reports: Sender<(u64, Option<Report>)>,
    members: Vec<Life>,
    lives: u64,
    score: Score,
}

impl Soak<'_> {
    fn start(&mut self, seat: usize) -> Result<Life> {
        let (number, options) = (self.lives, self.options);
        self.lives += 1;
        let mut command = Command::new(&self.installation.program);
        command.args(&self.installation.arguments).arg("soak-member");
        command.args([seat as u64, number, options.seed].map(|argument| argument.to_string()));
        command
            .args(options.memory.iter().map(name))
            .args(options.link.map(|link| format!("--link={}", name(&link))));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start a process")?;
        let (output, reports) = (child.stdout.take().context("it has no output")?, self.reports.clone());
        std::thread::spawn(move || {
            let lines =
                BufReader::new(output).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
            let _ = lines.map(Some).chain([None]).try_for_each(|report| reports.send((number, report)));
        });
        Ok(Life { child, number, card: None, last_heard: now() })
    }

    fn replace(&mut self, seat: usize) -> Result<()> {
        self.score.note_kill(self.members[seat].number);
        // Its successor takes over its slots at the others.
        self.members[seat].kill();
        self.members[seat] = self.start(seat)?;
        Ok(())
    }

    fn take(&mut self, life: u64, report: Option<Report>) -> Result<()> {
        let Some(seat) = self.members.iter().position(|member| member.number == life) else { return Ok(()) };
        self.members[seat].last_heard = now();
        match report {
            None => bail!("process {seat} ended by itself: {}", self.members[seat].child.wait()?),
            Some(Report::Hello(card)) => {
                let others: Vec<_> = self.members.iter().filter_map(|member| member.card.clone()).collect();
                others.iter().for_each(|other| self.members[seat].introduce(other));
                self.members.iter_mut().filter(|it| it.card.is_some()).for_each(|it| it.introduce(&card));
                self.members[seat].card = Some(card);
            }
            Some(Report::Progress { operations, bytes, usage }) => {
                self.score.note_progress(operations, bytes, (seat < VETERANS).then_some((seat, usage)))
            }
            Some(Report::Lost(loss)) => {
                self.score.note_loss(&loss).with_context(|| format!("process {seat}"))?
            }
        }
        Ok(())
    }
}

pub(crate) fn run(installation: &Installation, options: &Options) -> Result<()> {
    link::check(options.link)?;
    if options.memory.iter().any(|kind| kind.is_gpu()) {
        ensure!(
            !memferry_cuda::gpus().context("CUDA memory needs a GPU")?.is_empty(),
            "CUDA memory needs a GPU"
        );
    }
    let ((sender, reports), mut rng) = (channel(), fastrand::Rng::with_seed(options.seed));
    let score = Score::new(options.seconds);
    let mut soak = Soak { installation, options, reports: sender, members: Vec::new(), lives: 0, score };
    soak.members = (0..options.processes.into()).map(|seat| soak.start(seat)).collect::<Result<_>>()?;

    output::print(score::HEADINGS)?;
    let mut next_kill = now() + options.kill_every;
    while !soak.score.is_over() {
        if let Ok((life, report)) =
            reports.recv_timeout(next_kill.saturating_sub(now()).min(Duration::from_millis(100)))
        {
            soak.take(life, report)?;
        }
        if let Some(seat) = soak.members.iter().position(|member| now() - member.last_heard > 2 * PATIENCE) {
            bail!("process {seat} hangs: it has finished nothing in {:?}", 2 * PATIENCE);
        }
        if now() >= next_kill {
            soak.replace(rng.usize(VETERANS..soak.members.len()))?;
            next_kill = now() + options.kill_every.mul_f64(2.0 * rng.f64());
        }
        soak.score.row_if_due().map_or(Ok(()), |row| output::print(&row))?;
    }
    soak.members.iter_mut().for_each(|member| drop(member.child.kill()));
    output::print(&soak.score.verdict()?)
}
