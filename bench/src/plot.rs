//! Goodput against offered load, as an SVG line plot.

const COLOURS: [&str; 4] = ["#1f6feb", "#d1242f", "#bf8700", "#57606a"];

/// Each point is a load and its goodput, both as shares of capacity.
pub struct Curve {
    pub name: &'static str,
    pub points: Vec<(f64, f64)>,
}

fn x(load: f64) -> f64 {
    70.0 + 160.0 * load
}

fn y(goodput: f64) -> f64 {
    290.0 - 250.0 * goodput
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{words}</text>"#)
}

fn line(points: &[(f64, f64)], colour: &str, width: usize) -> String {
    let points = points.iter().map(|&(load, goodput)| format!("{:.0},{:.0}", x(load), y(goodput)));
    let points = Vec::from_iter(points).join(" ");
    format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="{width}"/>"#)
}

pub fn draw(curves: &[Curve]) -> String {
    let mut parts = vec![
        text(10.0, 20.0, "start", "Served in time, % of capacity"),
        text(x(1.5), y(0.0) + 40.0, "middle", "Offered load, % of capacity"),
    ];
    for goodput in [0.0, 0.25, 0.5, 0.75, 1.0] {
        parts.push(line(&[(0.0, goodput), (3.0, goodput)], "#d8dee4", 1));
        parts.push(text(x(0.0) - 8.0, y(goodput) + 4.0, "end", &(100.0 * goodput).to_string()));
    }
    for load in [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0] {
        parts.push(text(x(load), y(0.0) + 18.0, "middle", &(100.0 * load).to_string()));
    }
    for ((curve, colour), key) in curves.iter().zip(COLOURS).zip([0.65, 0.57, 0.49, 0.41]) {
        parts.push(line(&[&[(0.0, 0.0)], &curve.points[..]].concat(), colour, 2));
        parts.push(line(&[(3.1, key), (3.25, key)], colour, 2));
        parts.push(text(x(3.3), y(key) + 4.0, "start", curve.name));
    }
    let frame = r#"xmlns="http://www.w3.org/2000/svg" width="680" height="340" font-family="sans-serif" font-size="12""#;
    let parts = parts.join("\n");
    format!(
        "<svg {frame}>\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{parts}\n</svg>\n"
    )
}
