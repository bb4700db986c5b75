//! `coordq doctor`.

use std::time::Duration;

use coordq::{Budget, Client, Finding, Liveness, MemberInfo, Space};
use serde_json::json;

use crate::output::exit::{Code, Exit, Result};
use crate::output::fullness::{WARN_AT_PERCENT_OF_BUDGET, WARN_AT_PERCENT_OF_QUOTA};
use crate::output::progress::Progress;
use crate::output::stdout::Output;
use crate::output::text::{self, age, painted, printable, size};

const SLOW_ROUND_TRIP: Duration = Duration::from_millis(100);
/// The most clock skew that is tolerated. etcd's clock can be read only to the second.
const MAX_SKEW_S: f64 = 2.0;

/// Check the cluster, the workers, the queues and the stored tree; exit with 1 if there is a problem
///
/// The checks are safe to run on busy queues. A warning does not change the exit code.
#[derive(clap::Args)]
pub struct Args {
    /// Repair whatever can be repaired safely; no message is ever deleted
    #[arg(long)]
    repair: bool,
}

/// How a check turned out. A warning or a problem carries advice on what to do.
enum Verdict<'a> {
    Fine,
    Repaired,
    Warning(&'a str),
    Problem(&'a str),
}

/// The printer of findings, which also counts the problems among them.
struct Report<'a> {
    output: &'a mut Output,
    problems: usize,
}

impl Args {
    pub async fn run(&self, url: &str, output: &mut Output) -> Result {
        let mut report = Report { output, problems: 0 };
        let mut answers = Vec::new();
        for (host, answer) in Client::connect(url).members().await? {
            report.member(&host, &answer);
            answers.extend(answer);
        }
        report.cluster(&answers);
        report.flush().await?;
        if !answers.is_empty() {
            let (client, progress) = (Client::connect(url).await?, Progress::doing("reading the queues"));
            let checked = self.check_tree(&client, &mut report).await;
            drop((progress, client.close().await));
            report.flush().await?;
            checked?;
        }
        match report.problems {
            0 => Ok(()),
            1 => Err(Exit::failed("there is 1 problem")),
            problems => Err(Exit::failed(format_args!("there are {problems} problems"))),
        }
    }

    async fn check_tree(&self, client: &Client, report: &mut Report<'_>) -> Result {
        let findings = if self.repair { client.repair().await? } else { client.audit().await? };
        if findings.is_empty() {
            report.add("audit", None, "the stored tree is sound", Verdict::Fine);
        }
        for Finding { check, queue, problem, advice, is_harmful, is_repaired, .. } in findings {
            let advice = advice.replace("a repair", "`coordq doctor --repair`");
            let verdict = match (is_repaired, is_harmful) {
                (true, _) => Verdict::Repaired,
                (_, true) => Verdict::Problem(&advice),
                (_, false) => Verdict::Warning(&advice),
            };
            report.add(check, queue.as_deref(), &problem, verdict);
        }
        report.budget(client).await?;
        report.workers(client).await?;
        report.queues(client).await
    }
}

impl Report<'_> {
    /// Ignores a closed stdout, which must neither stop the repairs nor change the exit code.
    async fn flush(&mut self) -> Result {
        self.output.flush().await.or_else(|exit| if exit.code == Code::Done { Ok(()) } else { Err(exit) })
    }

    fn add(&mut self, check: &str, subject: Option<&str>, finding: &str, verdict: Verdict<'_>) {
        let (level, style, advice) = match verdict {
            Verdict::Fine => ("ok", text::GOOD, None),
            Verdict::Repaired => ("repaired", text::GOOD, None),
            Verdict::Warning(advice) => ("warning", text::DOUBTFUL, Some(advice)),
            Verdict::Problem(advice) => ("problem", text::BAD, Some(advice)),
        };
        self.problems += usize::from(matches!(verdict, Verdict::Problem(_)));
        if self.output.is_json {
            return self.output.json(
                &json!({ "level": level, "check": check, "subject": subject, "finding": finding, "advice": advice }),
            );
        }
        let finding = subject.map_or_else(|| finding.to_owned(), |subject| format!("{subject}: {finding}"));
        self.output.line(format_args!(
            "{} {check:10} {}",
            painted(format_args!("{level:8}"), style),
            printable(finding.as_bytes(), "")
        ));
        advice.into_iter().for_each(|advice| self.output.line(format_args!("{:19} -> {advice}", "")));
    }

    fn member(&mut self, host: &str, answer: &coordq::Result<MemberInfo>) {
        let member = match answer {
            Ok(member) => member,
            Err(error) => {
                let advice = match error.kind() {
                    coordq::ErrorKind::Unavailable => {
                        "check that it runs, that this machine can reach it, and that it can reach a majority"
                    }
                    _ => "correct the URL, the login or the server's settings",
                };
                return self.add("member", Some(host), &error.to_string(), Verdict::Problem(advice));
            }
        };
        let role = member.is_leader.map_or("", |is_leader| if is_leader { ", the leader" } else { ", a follower" });
        let version = member.version.as_deref().unwrap_or("unknown");
        let finding = format!("version {version}{role}, answers in {:.1} ms", member.round_trip.as_secs_f64() * 1000.0);
        let slow = Verdict::Warning("every call waits at least this long; look at the network and the member's load");
        self.add(
            "member",
            Some(host),
            &finding,
            if member.round_trip > SLOW_ROUND_TRIP { slow } else { Verdict::Fine },
        );
    }

    fn cluster(&mut self, members: &[MemberInfo]) {
        self.session(members);
        self.clock(members);
        self.space(members);
        self.fragmentation(members);
        self.compaction(members);
    }

    fn session(&mut self, members: &[MemberInfo]) {
        // etcd grants no session while its NOSPACE alarm is raised.
        let with_sessions = members.iter().filter(|member| !member.session_timeout.is_zero());
        if let Some(member) =
            with_sessions.max_by_key(|member| member.session_timeout.abs_diff(member.session_timeout_asked))
        {
            let [granted, asked] =
                [member.session_timeout, member.session_timeout_asked].map(humantime::format_duration);
            let differs = Verdict::Warning(
                "recovery uses the granted timeout; ask for that timeout, or change the server's bounds",
            );
            let verdict = if member.session_timeout == member.session_timeout_asked { Verdict::Fine } else { differs };
            self.add("session", None, &format!("a timeout of {granted} is granted, of {asked} asked for"), verdict);
        }
    }

    fn clock(&mut self, members: &[MemberInfo]) {
        if let Some(skew) =
            members.iter().filter_map(|member| member.clock_ahead_s).max_by(|a, b| a.abs().total_cmp(&b.abs()))
        {
            let skewed =
                Verdict::Problem("delays and retries depend on the clients' clocks; run NTP here and on the servers");
            let finding = format!("the skew between this machine and the servers is {:.1} s at most", skew.abs());
            self.add("clock", None, &finding, if skew.abs() > MAX_SKEW_S { skewed } else { Verdict::Fine });
        }
    }

    fn space(&mut self, members: &[MemberInfo]) {
        if members.iter().filter_map(|member| member.space).any(|space| space.is_alarmed) {
            let advice = "clear or destroy any backlog that fills it; then compact and defragment etcd, and run `etcdctl alarm disarm`";
            self.add("room", None, "etcd's NOSPACE alarm is raised, and it takes no writes", Verdict::Problem(advice));
        } else if let Some(space) =
            members.iter().filter_map(|member| member.space).find(|space| space.is_use_estimated)
        {
            let finding = "cannot tell how full etcd is";
            self.add("room", None, finding, Verdict::Problem(space.doubt().unwrap_or_default()));
        } else if let Some(space @ Space { used, quota, .. }) =
            members.iter().filter_map(|member| member.space).max_by_key(|space| space.used)
        {
            let usual = format!(
                "publishing stops at {}%; compact etcd, clear some backlog, or raise its quota",
                Space::MOST_USED_PERCENT
            );
            let (percent, advice) = (used / (quota / 100).max(1), space.doubt().unwrap_or(&usual));
            let verdict = match percent {
                Space::MOST_USED_PERCENT.. => Verdict::Problem(advice),
                WARN_AT_PERCENT_OF_QUOTA.. => Verdict::Warning(advice),
                _ if space.is_quota_assumed => Verdict::Warning(advice),
                _ => Verdict::Fine,
            };
            self.add(
                "room",
                None,
                &format!("{} is in use, {percent}% of a quota of {}", size(used), size(quota)),
                verdict,
            );
        }
    }

    fn fragmentation(&mut self, members: &[MemberInfo]) {
        let is_fragmented =
            |space: &Space| !space.is_alarmed && space.allocated / Space::MOST_ALLOCATED_PERCENT > space.quota / 100;
        if let Some(Space { allocated, .. }) = members.iter().filter_map(|member| member.space).find(is_fragmented) {
            let finding =
                format!("etcd's file has grown to {}, so values of over 2 KiB are not written", size(allocated));
            self.add("room", None, &finding, Verdict::Problem("compact etcd, and then run `etcdctl defrag --cluster`"));
        }
    }

    fn compaction(&mut self, members: &[MemberInfo]) {
        let Some(is_compacted) = members.iter().filter_map(|member| member.is_compacted).max() else { return };
        let is_asked = members.iter().any(|member| member.is_asked_to_compact);
        let may_compact = members.iter().all(|member| member.may_compact != Some(false));
        if is_asked && !may_compact {
            let finding = "compact= does nothing, because this etcd lets only the root role compact";
            let advice = "run etcd with --auto-compaction-retention, and take compact= out of the URL";
            let verdict = if is_compacted { Verdict::Warning(advice) } else { Verdict::Problem(advice) };
            self.add("compaction", None, finding, verdict);
        }
        let never = "etcd's history has never been compacted";
        let (finding, verdict) = match (is_compacted, may_compact, is_asked) {
            (true, ..) => ("etcd's history has been compacted before", Verdict::Fine),
            (false, true, true) => ("etcd's history has not been compacted yet; compact= will do that", Verdict::Fine),
            (false, true, false) => (
                never,
                Verdict::Warning(
                    "unless the cluster is new, run etcd with --auto-compaction-retention, or add compact=5m to the URL",
                ),
            ),
            (false, false, _) => {
                (never, Verdict::Warning("unless the cluster is new, run etcd with --auto-compaction-retention"))
            }
        };
        self.add("compaction", None, finding, verdict);
    }

    async fn budget(&mut self, client: &Client) -> Result {
        let Budget { max_bytes: Some(limit), used, .. } = client.budget().await? else { return Ok(()) };
        let percent = (used as f64 / limit as f64 * 100.0).round() as u64;
        let advice = "publishing stops at the budget; add workers, clear some backlog or destroy unused queues, or if the servers have the space, \
                      raise it with `coordq config max_bytes=SIZE`";
        // A publish that would exceed the budget is refused, so the budget counts as reached slightly early.
        let is_reached = limit.saturating_sub(used) < (coordq::MAX_PAYLOAD_BYTES as u64).min(limit / 100);
        let verdict = match percent {
            _ if is_reached => Verdict::Problem(advice),
            WARN_AT_PERCENT_OF_BUDGET.. => Verdict::Warning(advice),
            _ => Verdict::Fine,
        };
        let finding = format!("all queues take {}, {percent}% of the root's budget of {}", size(used), size(limit));
        self.add("budget", None, &finding, verdict);
        Ok(())
    }

    async fn workers(&mut self, client: &Client) -> Result {
        let workers = client.workers().await?;
        let (alive, absent): (Vec<_>, Vec<_>) = workers.iter().partition(|worker| worker.liveness == Liveness::Alive);
        self.add("workers", None, &format!("clients alive: {}", alive.len()), Verdict::Fine);
        if !absent.is_empty() {
            let held: usize = absent.iter().map(|worker| worker.running.len()).sum();
            let finding =
                format!("clients that have lost their session: {}; messages that they hold: {held}", absent.len());
            self.add(
                "workers",
                None,
                &finding,
                Verdict::Warning("a running consumer recovers those messages after the grace period, and any client that writes removes dead publishers; see `coordq workers`"),
            );
        }
        Ok(())
    }

    async fn queues(&mut self, client: &Client) -> Result {
        for (name, stats) in client.stats().await? {
            let (settings, subject) = (client.raw_queue(&name)?.settings().await?, Some(name.as_str()));
            // Users paste advice into shells, so a name that would need quoting is replaced by a placeholder.
            let is_plain =
                !name.starts_with('-') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
            let shell_name = if is_plain { &name } else { "QUEUE" };
            // Completed messages are not counted, because they are evicted to make room for new messages.
            let messages = stats.ready
                + stats.running
                + stats.scheduled
                + stats.retrying
                + stats.held
                + stats.dead
                + stats.waiting;
            let bytes = stats.bytes.saturating_sub(stats.kept_bytes);
            // Add one message of average size, because a publish that would exceed the limit is refused.
            let bytes = bytes.saturating_add(bytes / messages.max(1));
            let fullness =
                f64::max(messages as f64 / settings.max_messages as f64, bytes as f64 / settings.max_bytes as f64);
            if fullness >= 0.9 {
                let advice =
                    "add workers, clear the dead messages, or raise max_messages and max_bytes with `coordq config`";
                let verdict = if fullness >= 1.0 { Verdict::Problem(advice) } else { Verdict::Warning(advice) };
                self.add(
                    "queue",
                    subject,
                    &format!("it is at {:.0}% of its limit", fullness.min(1.0) * 100.0),
                    verdict,
                );
            }
            if stats.paused {
                self.add(
                    "queue",
                    subject,
                    "it is paused",
                    Verdict::Warning(&format!("`coordq resume {shell_name}` resumes it")),
                );
            } else if let Some(oldest) = stats.oldest_ready.filter(|_| stats.consumers == 0) {
                let finding = format!("it has no consumer, and {} ready, the oldest for {}", stats.ready, age(oldest));
                self.add("queue", subject, &finding, Verdict::Warning("start a worker, unless the queue is polled"));
            }
            if stats.blocked_keys > 0 {
                let advice =
                    format!("`coordq ls {shell_name} --blocking` shows the dead messages; retry or delete them");
                self.add(
                    "queue",
                    subject,
                    &format!("it has {}", text::some(stats.blocked_keys, "blocked key")),
                    Verdict::Warning(&advice),
                );
            }
            if stats.consumers == 0 && client.raw_queue(&name)?.crons().await?.iter().any(|cron| cron.is_due) {
                self.add(
                    "queue",
                    subject,
                    "a schedule is due, and no consumer is running to publish its message",
                    Verdict::Warning("start a worker, unless the queue is polled"),
                );
            }
            if stats.dead > 0 {
                let advice = format!(
                    "`coordq ls {shell_name} --state dead` says why, and `coordq retry {shell_name} --dead` runs them again"
                );
                self.add("queue", subject, &format!("it has {} dead", stats.dead), Verdict::Warning(&advice));
            }
        }
        Ok(())
    }
}
