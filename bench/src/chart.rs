//! The medians as an SVG bar chart.

use crate::table::Row;
use std::fmt::Write;

const LINE: usize = 17;
const LABEL_WIDTH: usize = 250;
const BAR_WIDTH: f64 = 400.0;

pub fn draw(rows: &[Row]) -> String {
    let (mut body, mut y) = (String::new(), 0);
    for row in rows {
        y += 2 * LINE;
        let _ = writeln!(
            body,
            r#"<text x="10" y="{y}" font-weight="bold">{} ({}, shorter is better)</text>"#,
            row.title, row.unit
        );
        let longest = row.medians.iter().map(|(_, median)| *median).fold(0.0, f64::max);
        for (name, median) in &row.medians {
            y += LINE;
            let (width, top) = (BAR_WIDTH * median / longest, y - 11);
            let colour = if name.starts_with("scopepool") { "#1f6feb" } else { "#b1b8c0" };
            let _ = writeln!(
                body,
                r#"<text x="{}" y="{y}" text-anchor="end">{name}</text>"#,
                LABEL_WIDTH - 8
            );
            let _ = writeln!(
                body,
                r#"<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.0}" height="13" fill="{colour}"/>"#
            );
            let _ = writeln!(
                body,
                r#"<text x="{:.0}" y="{y}">{median:.0}</text>"#,
                LABEL_WIDTH as f64 + width + 6.0
            );
        }
    }
    let frame = format!(
        r#"xmlns="http://www.w3.org/2000/svg" width="720" height="{}" font-family="sans-serif" font-size="12""#,
        y + LINE
    );
    format!("<svg {frame}>\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{body}</svg>\n")
}
