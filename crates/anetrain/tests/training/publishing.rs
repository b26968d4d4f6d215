//! What runs say of themselves: model cards, and the table of `report`.

use crate::project::{Project, TRAIN, field, finish};

fn card(project: &Project, options: &str) -> String {
    project.json(&format!("export {options} --out export"));
    let card = String::from_utf8(project.read("export/README.md")).unwrap();
    std::fs::remove_dir_all(project.path("export")).unwrap();
    card
}

#[test]
fn a_card_has_each_stage_with_its_scores_and_nothing_private() {
    let project = Project::new();
    let first = project.json("train --model tiny --data text.txt --seq 16 --steps 3 --out first");
    project
        .write("secret.jsonl", "{\"prompt\": \"hidden\", \"completion\": \"words\"}\n".repeat(4));
    project.json("train --model first --data secret.jsonl --system password --lora-rank 2 --steps 2 --lr 0.25 --out second");
    let held_out = field(&first, "eval", "loss");
    for (format, library, base) in
        [("hf", "transformers", "`tiny`"), ("peft", "peft", "`base`"), ("mlx", "mlx", "`tiny`")]
    {
        let card = card(&project, &format!("--model second --format {format}"));
        let scores = format!("| loss | {:.4} | {:.4} |", held_out[0], held_out[1]);
        for part in
            [&format!("library_name: {library}"), &scores, base, "stage 2", "| `lr` | 0.25 |"]
        {
            assert!(card.contains(part), "{part}:\n{card}");
        }
        for private in
            [project.path("").to_str().unwrap(), "secret", "hidden", "password", "base_model"]
        {
            assert!(!card.contains(private), "{private}:\n{card}");
        }
    }
}

#[test]
fn the_card_of_the_best_weights_has_their_step() {
    let project = Project::new();
    project.json(&format!("{TRAIN} --steps 2 --lr 5 --warmup 0 --out run"));
    assert!(card(&project, "--model run/best --format hf").contains("those of step 0"));
    assert!(card(&project, "--model run --format hf").contains("those of step 2"));
}

#[test]
fn an_edited_card_is_not_replaced() {
    let project = Project::new();
    let export = "export --model tiny --format hf --out export";
    project.json(export);
    project.json(export);
    project.write("export/README.md", "My own words");
    project.says(export, 1, &["README.md has been edited"]);
    assert!(project.read("export/README.md") == b"My own words");
}

#[test]
fn report_prints_the_results_and_the_settings_that_differ() {
    let project = Project::new();
    let ends = ["0.01", "0.02"]
        .map(|lr| project.result(&format!("{TRAIN} --steps 2 --lr {lr} --out at{lr}")));
    let (table, _) = finish(&mut project.command("report at0.01 at0.02"), 0);
    let rows: Vec<Vec<&str>> =
        table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(
        [&rows[0], &rows[rows.len() - 1]],
        [&vec!["at0.01", "at0.02"], &vec!["report.html"]]
    );
    assert!(
        rows.contains(&vec!["lr", "0.01", "0.02"]) && !table.contains("weight_decay"),
        "{table}"
    );
    assert!(
        ends.iter().all(|end| table.contains(&format!("{:.4}", end["val_loss"].as_f64().unwrap())))
    );
    assert_eq!(
        project.result("report at0.01 at0.02")["results"][1]["val_loss"],
        ends[1]["val_loss"]
    );
    assert_eq!(finish(&mut project.command("report at0.01"), 0).0, "report.html\n");
}

#[test]
fn a_run_that_has_trained_on_since_is_no_stage_and_an_adapter_names_its_own_base() {
    let project = Project::new();
    project.json(&format!("{TRAIN} --steps 1 --out first"));
    project.json("train --model first --data text.txt --seq 16 --steps 2 --out second");
    project.json("train --out first --resume --steps 3 --accept-changes");
    let whole = card(&project, "--model second --format hf");
    assert!(whole.contains("the local `first`") && !whole.contains("step 3"), "{whole}");
    project
        .json("train --model second --data text.txt --seq 16 --steps 1 --lora-rank 2 --out third");
    assert!(
        card(&project, "--model third --format peft").contains("adapter from the local `base`")
    );
}
