//! The results as one SVG: panels of bars for each scenario.

use svg::node::element::{Line, Rectangle, Text};
use svg::{Document, Node};

use crate::results::{Metric, Outcome, Summary, figure};

const MARGIN: f64 = 16.0;
const LINE: f64 = 19.0;
const NAMES_WIDTH: f64 = 180.0;
const PANELS: u8 = 3;
const PANEL_WIDTH: f64 = 240.0;
const LONGEST_BAR: f64 = 175.0;
const BAR_HEIGHT: f64 = 12.0;

pub fn draw(outcomes: &[Outcome]) -> Document {
    // Without a background of its own, the text would vanish on a dark page.
    let background =
        Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white");
    let mut chart =
        Document::new().set("font-family", "sans-serif").set("font-size", 12).add(background);
    let mut y = MARGIN;
    for outcome in outcomes {
        chart.append(text(&outcome.title, MARGIN, y + LINE).set("font-weight", "bold"));
        y += 2.0 * LINE;
        for (line, row) in (1..).zip(&outcome.rows) {
            chart.append(text(&row.contestant, MARGIN, y + f64::from(line) * LINE));
        }
        for (column, &metric) in (0..PANELS).zip(outcome.metrics()) {
            let x = MARGIN + NAMES_WIDTH + f64::from(column) * PANEL_WIDTH;
            panel(&mut chart, outcome, metric, x, y);
        }
        y += (outcome.rows.len() as f64 + 0.5) * LINE;
    }
    let (width, height) = (MARGIN + NAMES_WIDTH + f64::from(PANELS) * PANEL_WIDTH, y + MARGIN);
    chart.set("viewBox", (0.0, 0.0, width, height)).set("width", width).set("height", height)
}

/// A bar is a median, and its whisker is the range. The first row stands out, as in the ratios.
fn panel(chart: &mut Document, outcome: &Outcome, metric: Metric, x: f64, top: f64) {
    chart.append(text(metric.heading, x, top).set("fill", "#666"));
    let summaries: Vec<_> = outcome.rows.iter().map(|row| row.summary(metric)).collect();
    let largest =
        summaries.iter().flatten().map(|summary| summary.most).fold(f64::EPSILON, f64::max);
    let length = |value: f64| (value / largest * LONGEST_BAR).round();
    for (line, summary) in (1..).zip(summaries) {
        let y = top + f64::from(line) * LINE;
        let Some(Summary { least, median, most }) = summary else {
            chart.append(text("failed", x, y));
            continue;
        };
        let middle = y - 4.0;
        let bar = Rectangle::new().set("x", x).set("y", middle - BAR_HEIGHT / 2.0);
        let colour = if line == 1 { "#e8710a" } else { "#9db2c8" };
        chart
            .append(bar.set("width", length(median)).set("height", BAR_HEIGHT).set("fill", colour));
        let whisker = Line::new().set("x1", x + length(least)).set("x2", x + length(most));
        chart.append(whisker.set("y1", middle).set("y2", middle).set("stroke", "#333"));
        chart.append(text(&figure(median), x + length(most) + 6.0, y));
    }
}

fn text(content: &str, x: f64, y: f64) -> Text {
    Text::new(content).set("x", x).set("y", y)
}
