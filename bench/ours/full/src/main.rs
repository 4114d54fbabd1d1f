//! The variants with telemetry, and those with a database.

mod burdens;
mod outbox;
mod pools;
mod stores;
mod telemetry;

fn main() -> anyhow::Result<()> {
    let job = contest::first_job()?;
    if job.work.is_outbox() {
        return outbox::compete(job);
    }
    ours::compete(|builder, job, _| async move {
        if telemetry::install(&job.variant)? {
            return Ok(builder.handler(ours::consume::order));
        }
        stores::configure(builder.in_flight(ours::consume::IN_FLIGHT), job).await
    })
}
