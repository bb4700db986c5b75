//! The worker's pool of supervisor processes. Each running command has its own supervisor, which a later command
//! reuses.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use coordq::{Job, Raw};
use rustix::process::{Signal, getpid, kill_process};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::signal::unix::{SignalKind, signal};

use super::family::{self, LOOK_AGAIN, Process};
use super::launch::{Event, Launch};
use super::protocol::{Order, Receiver, Report, SUPERVISOR};
use crate::output::log;
use crate::process::shutdown::Shutdown;

/// The time between SIGTERM and SIGKILL for a run that is dropped. When claims are in doubt, the library leaves only
/// 250 ms before other consumers may take the messages.
const URGENT_KILL_AFTER: Duration = Duration::from_millis(100);
/// The longest that the thread blocks while processes end. A process that takes longer has already been killed, and is
/// stuck in the kernel.
const LONGEST_BLOCK: Duration = Duration::from_secs(1);

pub struct Pool {
    shutdown: Shutdown,
    idle: Mutex<Vec<Supervisor>>,
    /// The running commands, keyed by their supervisor's process id.
    busy: Mutex<HashMap<u32, Busy>>,
    /// The children that the process had before it became `coordq`, as after `sidecar & exec coordq work`.
    inherited: Vec<Process>,
}

struct Supervisor {
    process: Child,
    reports: Receiver<OwnedReadHalf>,
    orders: OwnedWriteHalf,
    interrupter: Interrupter,
}

/// A supervisor's entry in the pool while it runs a command.
struct Busy {
    job: Job<Raw>,
    interrupter: Interrupter,
    /// When the supervisor was told to end its command urgently.
    hurried_at: Option<Instant>,
}

/// A second handle on a supervisor's socket, for callers that cannot await.
#[derive(Clone)]
struct Interrupter(Arc<UnixStream>);

/// A command that has been handed to a supervisor.
///
/// Dropping a run ends the command urgently. The drop blocks the thread, so that the command is gone before its message
/// is released.
pub struct Run<'a> {
    pool: &'a Pool,
    /// `None` once the command has ended.
    supervisor: Option<Supervisor>,
}

impl Pool {
    pub fn new(shutdown: &Shutdown) -> io::Result<Self> {
        // If a supervisor is killed, its descendants become the worker's children, and must be reaped. If the worker is
        // PID 1, the same goes for every other orphan.
        family::adopt_orphans();
        let mut child_exits = signal(SignalKind::child())?;
        tokio::spawn(async move {
            loop {
                family::reap(|_, _| {});
                child_exits.recv().await;
            }
        });
        let (idle, busy) = Default::default();
        Ok(Self { shutdown: shutdown.clone(), idle, busy, inherited: family::children() })
    }

    pub async fn start(&self, launch: &Launch<'_>) -> io::Result<Run<'_>> {
        let start = Order::Start(launch.into()).into_frame();
        let supervisor = loop {
            let reused = locked(&self.idle).pop();
            let is_new = reused.is_none();
            let mut supervisor = match reused {
                Some(supervisor) => supervisor,
                None => Supervisor::spawn().await.map_err(|error| {
                    io::Error::new(error.kind(), format!("cannot start a process to supervise it: {error}"))
                })?,
            };
            match supervisor.orders.write_all(&start).await {
                Ok(()) => break supervisor,
                Err(error) if is_new => return Err(error),
                // The reused supervisor has exited since its last command, so try another.
                Err(_) => {}
            }
        };
        let busy = Busy { job: launch.job.clone(), interrupter: supervisor.interrupter.clone(), hurried_at: None };
        locked(&self.busy).insert(supervisor.process.id(), busy);
        Ok(Run { pool: self, supervisor: Some(supervisor) })
    }

    pub fn running(&self) -> usize {
        locked(&self.busy).len()
    }

    fn hurry(&self, is_chosen: impl Fn(&Busy) -> bool) {
        for busy in locked(&self.busy).values_mut().filter(|busy| busy.hurried_at.is_none() && is_chosen(busy)) {
            busy.interrupter.end(URGENT_KILL_AFTER);
            busy.hurried_at = Some(Instant::now());
        }
    }

    fn block_until(&self, since: Instant, mut is_done: impl FnMut() -> bool) {
        while !is_done() && since.elapsed() < LONGEST_BLOCK && !self.shutdown.overdue.is_cancelled() {
            std::thread::sleep(LOOK_AGAIN);
        }
    }

    /// Ends the worker as kill -9 would. A supervisor is a part of its worker, so a command that gets its supervisor
    /// killed has crashed the worker, and its message must count that crash.
    fn crash(&self) -> ! {
        self.block_until(Instant::now(), || {
            family::reap(|_, _| {});
            let mut children = family::children();
            children.retain(|child| !self.inherited.contains(child));
            let pids = family::with_descendants(children).into_iter().filter_map(Process::pid);
            pids.filter(|&pid| kill_process(pid, Signal::KILL).is_ok()).count() == 0
        });
        log::say("the process that supervises a command was killed, so the worker ends as in a crash");
        log::flush();
        let _ = kill_process(getpid(), Signal::KILL);
        // PID 1 cannot kill itself.
        std::process::exit(128 + Signal::KILL.as_raw())
    }
}

/// Reaps the supervisors, because the process that would inherit them may never do so.
impl Drop for Pool {
    fn drop(&mut self) {
        let (idle, since) = (std::mem::take(&mut *locked(&self.idle)), Instant::now());
        idle.iter().for_each(Supervisor::dismiss);
        idle.into_iter().for_each(|mut supervisor| self.block_until(since, || supervisor.has_exited()));
    }
}

impl Run<'_> {
    /// Asks the supervisor to send the command SIGTERM now, and SIGKILL after at most `kill_after`.
    pub fn end(&mut self, kill_after: Duration) {
        if let Some(supervisor) = &self.supervisor {
            supervisor.interrupter.end(kill_after);
        }
    }

    /// Waits for the run's next event. Safe to cancel.
    pub async fn next(&mut self) -> Event {
        loop {
            let Some(supervisor) = &mut self.supervisor else { return std::future::pending().await };
            let (event, is_reusable) = match supervisor.reports.report().await {
                None => self.pool.crash(),
                Some(Report::Ready(())) => continue,
                Some(Report::ShutdownSignal(())) => {
                    self.pool.shutdown.begun.cancel();
                    continue;
                }
                Some(Report::Stderr(chunk)) => return Event::Stderr(chunk),
                Some(Report::Unstartable(cause)) => (Event::Unstartable(cause), true),
                Some(Report::Ended(ended)) if ended.has_survivors => {
                    tracing::warn!("a command has left processes that this user is not permitted to end");
                    (Event::Exited(ended.into()), false)
                }
                Some(Report::Ended(ended)) => (Event::Exited(ended.into()), true),
            };
            locked(&self.pool.busy).remove(&supervisor.process.id());
            locked(&self.pool.idle).extend(self.supervisor.take().filter(|_| is_reusable));
            return event;
        }
    }
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        let Some(mut supervisor) = self.supervisor.take() else { return };
        let Some(own) = locked(&self.pool.busy).remove(&supervisor.process.id()) else { return };
        if own.hurried_at.is_none() {
            own.interrupter.end(URGENT_KILL_AFTER);
            // Other runs are about to be dropped too, and their commands must start ending now, not one after another.
            // If this run was cancelled, those are the other cancelled runs. Otherwise they are all runs, because a
            // worker's claims are lost together.
            self.pool.hurry(|other| !own.job.is_cancelled() || other.job.is_cancelled());
        }
        supervisor.dismiss();
        self.pool.block_until(own.hurried_at.unwrap_or_else(Instant::now), || supervisor.has_exited());
    }
}

impl Supervisor {
    async fn spawn() -> io::Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        // The supervisor gets its own process group and name, so that it survives a kill -9 of the worker's group, or
        // of all processes with the worker's name.
        let process = Command::new(own_program()?)
            .arg0(SUPERVISOR)
            .arg(SUPERVISOR)
            .process_group(0)
            .stdin(OwnedFd::from(far_end))
            .spawn()?;
        socket.set_nonblocking(true)?;
        let interrupter = Interrupter(Arc::new(socket.try_clone()?));
        let (reader, orders) = tokio::net::UnixStream::from_std(socket)?.into_split();
        let mut reports = Receiver::new(reader);
        reports.report().await.ok_or_else(|| io::Error::other("it ended at once"))?;
        Ok(Self { process, reports, orders, interrupter })
    }

    /// Closes the socket. The supervisor then exits as soon as its command, if it has one, is gone.
    fn dismiss(&self) {
        let _ = self.interrupter.0.shutdown(std::net::Shutdown::Both);
    }

    /// An error from `try_wait` means that the process has already been reaped.
    fn has_exited(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }
}

impl Interrupter {
    fn end(&self, kill_after: Duration) {
        // The write can fail because the socket is still full of the payload. Closing the socket also ends the command.
        if (&*self.0).write_all(&Order::end(kill_after).into_frame()).is_err() {
            let _ = self.0.shutdown(std::net::Shutdown::Write);
        }
    }
}

/// The path of this executable. On Linux it names the running program, even after an upgrade has replaced the file.
fn own_program() -> io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
