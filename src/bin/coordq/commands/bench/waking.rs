//! Measures the latency and the writes of a single message sent to idle workers, and the cost of staying idle.

use std::time::{Duration, Instant};

use coordq::{Job, Raw};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::load::Figures;
use super::load::Load;
use crate::output::exit::{Exit, Result};

const SAMPLES: usize = 300;
/// Lets the consumers go back to waiting between two samples.
const PAUSE: Duration = Duration::from_millis(10);
/// Long enough for the last ack, and the cleanup after it, to finish.
const SETTLE_DOWN: Duration = Duration::from_secs(2);

pub async fn measure(load: &Load<'_>) -> Result<Figures> {
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let handler =
        move |job: Job<Raw>| std::future::ready(arrived.send((Instant::now(), job.token())).map_err(Into::into));
    // A sample is the time from calling `publish` to the start of the handler, and the fencing token. The token is the
    // claim's position among all the store's writes, so the difference of two tokens counts the writes between them.
    let mut sample = async |pause| {
        sleep(pause).await;
        let start = Instant::now();
        load.queue().publish(&load.payload[..]).await?;
        let (arrival, token) = arrivals.recv().await.ok_or_else(|| Exit::failed("the workers stopped"))?;
        Ok::<_, Exit>((arrival - start, token as f64))
    };
    let done = CancellationToken::new();
    let measure = async {
        // The first sample is discarded, because it includes the workers' startup.
        sample(PAUSE).await?;
        let (first, mut times) = (sample(PAUSE).await?.1, Vec::new());
        let mut last = first;
        for _ in 0..SAMPLES {
            let (took, token) = sample(PAUSE).await?;
            times.push(took);
            last = token;
        }
        times.sort();
        let mut figures = vec![
            ("latency_p50_ms", times[SAMPLES / 2].as_secs_f64() * 1e3),
            ("latency_p99_ms", times[SAMPLES * 99 / 100 - 1].as_secs_f64() * 1e3),
            ("writes_per_message", (last - first) / SAMPLES as f64),
        ];
        if let Some(idle) = load.args.idle {
            let (before, usual) = (sample(SETTLE_DOWN).await?.1, sample(SETTLE_DOWN).await?.1);
            let (start, used) = (Instant::now(), processor_time());
            sleep(idle).await;
            let used = processor_time().zip(used).map(|(now, before)| (now - before).div_duration_f64(start.elapsed()));
            figures.extend(used.map(|share| ("idle_cpu_percent", 100.0 * share)));
            figures.push(("idle_writes", (sample(PAUSE).await?.1 - usual - (usual - before)).max(0.0)));
        }
        done.cancel();
        Ok(figures)
    };
    let (logs, mut figures) = tokio::try_join!(load.work(handler, &done), measure)?;
    // Only ZooKeeper counts lost races among its writes, but they cost etcd just as much.
    figures
        .push(("lost_races_per_message", logs.iter().map(|log| log.lost_races as f64).sum::<f64>() / SAMPLES as f64));
    Ok(figures)
}

fn processor_time() -> Option<Duration> {
    #[cfg(unix)]
    return rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().ok();
    #[cfg(not(unix))]
    None
}
