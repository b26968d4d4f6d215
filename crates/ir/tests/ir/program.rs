//! Whole programs: the verifier, the text form and the reference device.

use anetrain_ir::Type::{Activation, Matrix, Vector};
use anetrain_ir::{
    Batch, Builder, Call, Device, Float, Function, Heads, Optimizer, Param, ParamId, Program,
    Reference, Skip, Slot, Storage, TokenRows, Update, Workload,
};

use crate::{build, noise, rotation};

/// Two calls of one attention layer, between a tied embedding and classifier.
fn program() -> Program {
    let layer = build(&[Activation(4), Vector(4), Matrix(2, 4)], |v| {
        let normed = v[0].rms_norm(v[1], 1e-5);
        let (keys, heads) = (normed.linear(v[2]), Heads::new(2, 1, 2));
        v[0] + normed.attention(keys.rope(&rotation(&[1.0])), keys, heads)
    });
    let params =
        [("table", Matrix(5, 4)), ("gain", Vector(4)), ("a", Matrix(2, 4)), ("b", Matrix(2, 4))];
    let call = |name: &str, weight| Call {
        name: name.into(),
        function: 0,
        params: vec![ParamId(1), ParamId(weight)],
        skips: Vec::new(),
    };
    Program {
        params: params.map(|(name, ty)| Param::new(name, ty, true)).into(),
        functions: vec![layer],
        embedding: ParamId(0),
        calls: vec![call("first", 2), call("second", 3)],
        classifier: ParamId(0),
        logit_cap: None,
        token_rows: None,
    }
}

/// The same, with frozen tables in which rows 1 and 3 train.
fn with_token_rows(tied: bool) -> Program {
    let mut program = program();
    program.params[0].trainable = false;
    let mut declare = |name: &str, rows, trainable| {
        program.params.push(Param::new(name, Matrix(rows, 4), trainable));
        ParamId(program.params.len() - 1)
    };
    let embedding = declare("rows", 2, true);
    let (table, classifier) = match tied {
        true => (ParamId(0), embedding),
        false => (declare("head", 5, false), declare("head_rows", 2, true)),
    };
    let rows = TokenRows { ids: vec![1, 3], embedding, classifier, adam_rate_factor: 3.0 };
    Program { classifier: table, token_rows: Some(rows), ..program }
}

fn weights(program: &Program) -> Vec<Vec<f32>> {
    let draw = |(id, param): (ParamId, &Param)| noise(param.elements(), id.0);
    program.each_param().map(|it| draw(it).into_iter().map(|x| x as f32).collect()).collect()
}

/// A third layer also reads the embedding, and a second output of the layer before it.
fn with_skips() -> Program {
    let mut program = program();
    let maker = Builder::new("maker");
    let (x, w) = (maker.input(Activation(4)), maker.input(Matrix(2, 4)));
    program.functions.push(maker.finish_all(&[x * x, x.linear(w)]).unwrap());
    let heads = Heads::new(2, 1, 2);
    let types = [Activation(4), Activation(2), Activation(4)];
    program.functions.push(build(&types, |v| v[0].attention(v[1], v[1], heads) * v[2]));
    let skips = vec![Skip::Output { call: 0, output: 1 }, Skip::Embedding];
    program.calls[0] = Call { function: 1, params: vec![ParamId(2)], ..program.calls[0].clone() };
    program.calls.push(Call { name: "third".into(), function: 2, params: Vec::new(), skips });
    program
}

fn with_a_gradient_op() -> Function {
    build(&[Activation(4), Matrix(4, 4)], |v| v[0].matmul(v[1]))
}

#[test]
fn the_verifier_names_what_is_wrong() {
    type Spoil = fn(&mut Program);
    let faults: [(&str, Spoil); 17] = [
        ("needs at least one layer", |it| it.calls.clear()),
        ("must be kept in f32", |it| it.params[3].storage = Storage::Float(Float::Bf16)),
        ("an output of first is never read", |it| {
            *it = with_skips();
            it.calls.pop();
        }),
        ("the inputs of third do not fit", |it| {
            *it = with_skips();
            it.calls[2].skips[1] = Skip::Output { call: 2, output: 0 };
        }),
        ("two parameters are named a", |it| it.params[3].name = "a".into()),
        ("parameter b cannot have shape [0, 4]", |it| it.params[3].ty = Matrix(0, 4)),
        ("parameter b cannot have shape [tokens, 4]", |it| it.params[3].ty = Activation(4)),
        ("matrices of one shape", |it| it.classifier = ParamId(2)),
        ("matrices of one shape", |it| it.embedding = ParamId(9)),
        ("layer must take [tokens, 3] first", |it| it.params[0].ty = Matrix(5, 3)),
        ("returns its input unchanged", |it| it.functions[0] = build(&[Activation(4)], |v| v[0])),
        ("matmul as only a backward pass may", |it| it.functions[0] = with_a_gradient_op()),
        ("must be a parameter", |it| {
            it.functions[0] =
                build(&[Activation(4), Vector(1)], |v| v[0].fake_quant(v[1].scale(2.0)));
        }),
        ("second calls a function that does not exist", |it| it.calls[1].function = 1),
        ("the inputs of first do not fit", |it| it.calls[0].params.reverse()),
        ("the inputs of first do not fit", |it| it.calls[0].params[1] = ParamId(9)),
        ("must freeze the same inputs", |it| it.params[3].trainable = false),
    ];
    program().verify().unwrap();
    for (expected, spoil) in faults {
        let mut program = program();
        spoil(&mut program);
        let message = program.verify().expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_verifier_names_what_is_wrong_with_token_rows() {
    type Spoil = fn(&mut Program);
    let faults: [(&str, Spoil); 6] = [
        ("must ascend", |it| it.token_rows.as_mut().unwrap().ids = vec![3, 3]),
        ("within the vocabulary", |it| it.token_rows.as_mut().unwrap().ids = vec![1, 5]),
        ("have shape [1, 4]", |it| it.token_rows.as_mut().unwrap().ids = vec![1]),
        ("tied exactly if", |it| it.classifier = it.embedding),
        ("must be frozen", |it| it.params[0].trainable = true),
        ("no layer can read", |it| it.calls[0].params[1] = it.embedding),
    ];
    for (expected, spoil) in faults {
        let mut program = with_token_rows(false);
        spoil(&mut program);
        let message = program.verify().expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_text_form_shows_functions_and_calls() {
    let expected = "\
fn layer(%0: [tokens, 4], %1: [4], %2: [2, 4]) {
    %3: [tokens, 4] = rms_norm %0, %1 epsilon=1e-5
    %4: [tokens, 2] = linear %3, %2
    %5: [tokens, 2] = rope %4 size=2
    %6: [tokens, 4] = attention %3, %5, %4 heads=2/1 size=2
    %7: [tokens, 4] = add %0, %6
    return %7
}

x = embed table
x = layer(x, gain, a)
x = layer(x, gain, b)
loss = classify x, table
";
    assert_eq!(program().to_string(), expected);
}

#[test]
fn the_gradients_of_a_whole_program_match_differences() {
    [program(), with_skips(), with_token_rows(true), with_token_rows(false)]
        .into_iter()
        .for_each(check_gradients);
}

fn check_gradients(program: Program) {
    let optimizer = Some(Optimizer::Sgd);
    let (weights, workload) =
        (weights(&program), Workload { batch: 1, seq: 5, optimizer, recompute: false });
    let batch = Batch {
        tokens: vec![3, 1, 3, 0, 2],
        targets: vec![1, Batch::UNTRAINED, 4, 2, 2],
        positions: vec![0, 1, 2, 0, 1],
    };
    let mut reference = Reference.load(&program, &workload, &weights).unwrap();
    reference.accumulate(&batch, 0.5, None).unwrap();
    for (id, param) in program.each_param().filter(|(_, param)| param.trainable) {
        let mut gradient = vec![0.0; param.elements()];
        reference.read(Slot::Gradient(id), &mut gradient).unwrap();
        for (element, actual) in gradient.into_iter().enumerate() {
            let [(low, below), (high, above)] = [-1e-4, 1e-4].map(|step| {
                let mut weights = weights.clone();
                weights[id.0][element] += step;
                let loss = Reference.load(&program, &workload, &weights).unwrap().evaluate(&batch);
                (f64::from(weights[id.0][element]), loss.unwrap())
            });
            let expected = 0.5 * (above - below) / (high - low);
            let error = (f64::from(actual) - expected).abs();
            assert!(error < 1e-5, "{}[{element}]: {actual} for {expected}", param.name);
        }
    }
}

/// After bias correction, AdamW's first step is the learning rate against the gradient's sign.
#[test]
fn adamw_starts_with_a_step_of_the_learning_rate_and_decays_only_matrices() {
    let program = program();
    let optimizer = Some(Optimizer::AdamW { betas: [0.9, 0.95], epsilon: 1e-12 });
    let workload = Workload { batch: 1, seq: 1, optimizer, recompute: false };
    let ones: Vec<Vec<f32>> = program.params.iter().map(|it| vec![1.0; it.elements()]).collect();
    let mut reference = Reference.load(&program, &workload, &ones).unwrap();
    reference.write(Slot::Gradient(ParamId(1)), &[-3.0; 4]).unwrap();
    reference.write(Slot::Gradient(ParamId(2)), &[7.0; 8]).unwrap();
    let update = Update { step: 1, learning_rate: 0.25, weight_decay: 0.5, gradient_scale: 0.1 };
    reference.update(&update).unwrap();
    let (mut gain, mut matrix) = ([0.0; 4], [0.0; 8]);
    reference.read(Slot::Weight(ParamId(1)), &mut gain).unwrap();
    reference.read(Slot::Weight(ParamId(2)), &mut matrix).unwrap();
    assert_eq!((gain, matrix), ([1.25; 4], [0.625; 8]));
}

#[test]
fn token_rows_take_a_larger_step_of_adamw_and_no_decay() {
    let (program, rows) = (with_token_rows(true), ParamId(4));
    let optimizer = Some(Optimizer::AdamW { betas: [0.9, 0.95], epsilon: 1e-12 });
    let workload = Workload { batch: 1, seq: 1, optimizer, recompute: false };
    let ones: Vec<Vec<f32>> = program.params.iter().map(|it| vec![1.0; it.elements()]).collect();
    let mut reference = Reference.load(&program, &workload, &ones).unwrap();
    reference.write(Slot::Gradient(rows), &[7.0; 8]).unwrap();
    let update = Update { step: 1, learning_rate: 0.125, weight_decay: 0.5, gradient_scale: 1.0 };
    reference.update(&update).unwrap();
    let mut stepped = [0.0; 8];
    reference.read(Slot::Weight(rows), &mut stepped).unwrap();
    assert_eq!(stepped, [1.0 - 3.0 * 0.125; 8]);
}
