//! Growing the tables, and finding the rows that were never trained.

use anetrain_formats::{Float, StoredModel, export};
use anetrain_models::{CLASSIFIER, EMBEDDING};

use crate::fixture::{Fixture, WEIGHTS, all_linears, fails, values};

const WIDTH: usize = 16;

#[test]
fn new_rows_start_at_the_mean_and_are_exported() {
    for (tied, tables) in [(true, &[EMBEDDING][..]), (false, &[EMBEDDING, CLASSIFIER])] {
        let fixture = Fixture::new(tied);
        let base = fixture.open("base").unwrap();
        assert_eq!(base.clone().with_vocabulary(3).unwrap().config().vocabulary, 7);
        let grown = base.with_vocabulary(8).unwrap().with_vocabulary(9).unwrap();
        export::hugging_face(&grown, &fixture.path("grown"), Float::F32).unwrap();
        assert_eq!(fixture.open("grown").unwrap().config().vocabulary, 9);

        let (before, after) =
            (fixture.tensors(WEIGHTS), fixture.tensors("grown/model.safetensors"));
        for &table in tables {
            let (old, new) = after[table].1.split_at(7 * WIDTH);
            assert_eq!((old, new.len()), (&before[table].1[..], 2 * WIDTH));
            for (index, value) in new.iter().enumerate() {
                let mean = old[index % WIDTH..].iter().step_by(WIDTH).sum::<f32>() / 7.0;
                assert!((value - mean).abs() < 1e-8, "{value} for {mean}");
            }
        }
    }
    fails(Fixture::new(true).open("base").unwrap().with_vocabulary(1 << 30), &["vocab_size"]);
}

#[test]
fn rows_that_are_twins_zero_or_new_are_untrained() {
    let fixture = Fixture::new(false);
    let all = [6, 5, 4, 3, 2, 1, 0];
    assert_eq!(fixture.open("base").unwrap().untrained_tokens(&all).unwrap(), [0; 0]);
    fixture.edit_tensors(WEIGHTS, |tensors| {
        // Like Llama 3's unused rows, and then like Qwen2.5's.
        let embedding = &mut tensors.get_mut(EMBEDDING).unwrap().1;
        embedding[WIDTH..2 * WIDTH].iter_mut().for_each(|value| *value *= 1e-19);
        let classifier = &mut tensors.get_mut(CLASSIFIER).unwrap().1;
        for column in 0..WIDTH {
            classifier[3 * WIDTH + column] = 1.02 * classifier[5 * WIDTH + column];
            // As alike as a word and its capitalised form.
            classifier[2 * WIDTH + column] =
                0.3 * classifier[2 * WIDTH + column] + classifier[column];
        }
    });
    let model = fixture.open("base").unwrap();
    assert_eq!(model.untrained_tokens(&all).unwrap(), [1, 3, 5]);
    fails(model.untrained_tokens(&[7]), &["token id 7", "vocabulary of 7"]);
    let grown = model.with_vocabulary(8).unwrap();
    assert_eq!(grown.untrained_tokens(&[7, 0, 3]).unwrap(), [3, 7]);
}

#[test]
fn a_random_model_grows_at_random_and_has_no_untrained_tokens() {
    let config = Fixture::new(true).open("base").unwrap().config().clone();
    let grown = StoredModel::random(config, 0).with_vocabulary(9).unwrap();
    assert_eq!(grown.untrained_tokens(&[0, 7, 8]).unwrap(), [0; 0]);
    let table = &values(&grown).unwrap()[EMBEDDING];
    assert_ne!(table[7 * WIDTH..8 * WIDTH], table[8 * WIDTH..]);
}

#[test]
fn token_rows_train_faster_in_proportion_to_the_classifiers_elements() {
    let fixture = Fixture::new(false);
    let factor = |size: f32| {
        fixture.edit_tensors(WEIGHTS, |all| all.get_mut(CLASSIFIER).unwrap().1.fill(size));
        let lora = all_linears(1, None).with_tokens(&[1]);
        let program = fixture.open("base").unwrap().with_lora(lora).unwrap().program().unwrap();
        program.token_rows.unwrap().adam_rate_factor
    };
    assert_eq!([0.125, -0.25, 0.0].map(factor), [15.625, 31.25, 1.0]);
}
