//! Draws the work that was done at many sizes: one chart for each curve, one line a contender.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;

use crate::report::{Report, short};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(213, 94, 0), RGBColor(110, 110, 110), RGBColor(0, 114, 178), RGBColor(0, 158, 115)];

#[derive(Default)]
struct Chart<'a> {
    unit: &'a str,
    /// Each contender's medians, by the size's power of two.
    lines: Vec<(&'a str, Vec<(f64, f64)>)>,
}

/// A size that is a power of two, as in "64 KiB".
pub(crate) fn bytes(size: usize) -> String {
    let step = size.ilog2() / 10;
    format!("{} {}", size >> (10 * step), ["B", "KiB", "MiB", "GiB"][step as usize])
}

/// Writes an SVG file for each curve into `folder`.
pub(crate) fn draw_all(reports: &[Report], folder: &Path) -> Result<()> {
    let mut charts = BTreeMap::<&str, Chart<'_>>::new();
    for report in reports {
        let Some((curve, size)) = &report.plotted else { continue };
        let chart = charts.entry(curve).or_default();
        for (contender, unit, median) in report.medians() {
            let point = (f64::from(size.ilog2()), median);
            match chart.lines.iter_mut().find(|(name, _)| *name == contender) {
                Some((_, points)) => points.push(point),
                None => chart.lines.push((contender, vec![point])),
            }
            chart.unit = unit;
        }
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot make {folder:?}"))?;
    charts.iter().try_for_each(|(title, chart)| {
        let path = folder.join(title.to_lowercase().replace(' ', "-") + ".svg");
        chart.draw(title, &path).with_context(|| format!("cannot draw {path:?}"))
    })
}

impl Chart<'_> {
    fn draw(&self, title: &str, path: &Path) -> Result<()> {
        let values = self.lines.iter().flat_map(|(_, points)| points).map(|(_, value)| *value);
        let (least, most) = values.fold((f64::MAX, 0.0), |(l, m), it| (it.min(l), it.max(m)));
        let page = SVGBackend::new(path, (640, 400)).into_drawing_area();
        page.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&page)
            .caption(title, ("sans-serif", 22))
            .margin(12)
            .margin_right(28)
            .x_label_area_size(42)
            .y_label_area_size(72)
            .build_cartesian_2d(2.0..26.5, (least / 1.5..most * 1.5).log_scale())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(13)
            .label_style(("sans-serif", 14))
            .x_label_formatter(&|power| bytes(1 << *power as u32))
            .y_label_formatter(&|value| short(*value))
            .x_desc("message size")
            .y_desc(self.unit)
            .draw()?;
        for ((name, points), colour) in self.lines.iter().zip(COLOURS.into_iter().cycle()) {
            let style = colour.filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(points.iter().copied(), style).point_size(2))?
                .label(*name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::LowerRight).background_style(WHITE);
        legend.label_font(("sans-serif", 15)).draw()?;
        Ok(page.present()?)
    }
}
