//! What a thousand imitated nodes ask of Prometheus and of the collector: `make bench CASES="prometheus collector"`.

mod node;
mod prometheus;
mod pushes;

const NODES: usize = 1000;

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    match &words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["prometheus", program] => prometheus::measure(program),
        ["pushes", schedule] => pushes::measure(schedule),
        _ => eprintln!("give `prometheus PROGRAM` or `pushes FILE`"),
    }
}
