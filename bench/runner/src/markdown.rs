//! A scenario's results as a Markdown table.

use crate::results::{Metric, Outcome, RATE, Row, figure};

pub const LEGEND: &str = "Each figure is a median ± half the range. A ratio is the first row's figure divided by this row's in the same round: the median, and then the least and the most.\n";

pub fn table(outcome: &Outcome) -> String {
    let metrics = outcome.metrics();
    let mut headings = vec!["contestant".to_owned()];
    headings.extend(metrics.iter().flat_map(|metric| [metric.heading.into(), "ratio".into()]));
    headings.extend(outcome.ideal_rate.map(|ideal| format!("of the ideal {}", figure(ideal))));

    let mut text = format!("### `{}`: {}\n\n", outcome.scenario, outcome.title);
    text += &format!("| {} |\n|---|{}\n", headings.join(" | "), "--:|".repeat(headings.len() - 1));
    for row in &outcome.rows {
        text += &format!("| {} |\n", cells(outcome, row, metrics).join(" | "));
    }
    for row in &outcome.rows {
        if let Some(failure) = &row.failure {
            text += &format!("\n**{} failed:** {failure}\n", row.contestant);
        }
    }
    text
}

fn cells(outcome: &Outcome, row: &Row, metrics: &[Metric]) -> Vec<String> {
    let mut cells = vec![row.contestant.clone()];
    for &metric in metrics {
        let own = row.summary(metric);
        let value = own.map(|own| format!("{} ±{:.0}%", figure(own.median), own.spread() * 100.0));
        let ratio =
            outcome.rows[0].ratio_to(row, metric).filter(|_| !std::ptr::eq(row, &outcome.rows[0]));
        let ratio = ratio.map(|it| format!("{:.2} ({:.2} to {:.2})", it.median, it.least, it.most));
        cells.extend([value.unwrap_or("failed".into()), ratio.unwrap_or_default()]);
    }
    let rate = row.summary(RATE).zip(outcome.ideal_rate);
    cells.extend(rate.map(|(rate, ideal)| format!("{:.0}%", rate.median / ideal * 100.0)));
    cells
}
