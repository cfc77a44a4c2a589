//! Taking turns, and printing medians.

/// A name, and a way to measure one round. Smaller is better.
pub type Contender<'a> = (&'static str, Box<dyn FnMut() -> f64 + 'a>);

pub struct Row {
    pub title: String,
    pub unit: &'static str,
    pub medians: Vec<(&'static str, f64)>,
}

pub struct Report {
    rounds: usize,
    pub rows: Vec<Row>,
}

impl Report {
    pub fn new(rounds: usize) -> Self {
        Self { rounds, rows: Vec::new() }
    }

    /// Runs the contenders in turn, round after round, so that drift hits them alike. The first is
    /// the one that the ratios compare with.
    pub fn compare(&mut self, title: &str, unit: &'static str, mut contenders: Vec<Contender<'_>>) {
        let mut samples = vec![Vec::new(); contenders.len()];
        for round in 0..=self.rounds {
            for ((_, measure), samples) in contenders.iter_mut().zip(&mut samples) {
                let sample = measure();
                // Round 0 warms the pools and the caches.
                samples.extend((round > 0).then_some(sample));
            }
        }
        println!(
            "\n### {title}\n\n| Pool | Median, {unit} | Range | Times the first |\n|---|--:|--:|--:|"
        );
        let mut medians: Vec<(&str, f64)> = Vec::new();
        for ((name, _), samples) in contenders.iter().zip(&mut samples) {
            let [least, median, most] = [0.0, 0.5, 1.0].map(|share| percentile(samples, share));
            medians.push((name, median));
            println!(
                "| {name} | {median:.1} | {least:.1} to {most:.1} | {:.2} |",
                median / medians[0].1
            );
        }
        self.rows.push(Row { title: title.to_owned(), unit, medians });
    }
}

pub fn percentile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}
