use anetrain_mil::{DType, Type, blob};
use proptest::prelude::*;

fn two_tensors() -> (Vec<u8>, [u64; 2], Type) {
    let mut writer = blob::Writer::default();
    let second = Type::new(DType::Fp16, [32]);
    let offsets =
        [writer.push(&Type::new(DType::Fp16, [100]), &[1; 200]), writer.push(&second, &[2; 64])];
    (writer.finish().unwrap(), offsets, second)
}

#[test]
fn records_are_aligned_and_count_their_data_from_the_start_of_the_file() {
    let (file, offsets, second) = two_tensors();
    assert_eq!((offsets, file.len()), ([64, 384], 512));
    assert_eq!(file[..8], [2, 0, 0, 0, 2, 0, 0, 0]);
    assert_eq!(file[384..392], [0xEF, 0xBE, 0xAD, 0xDE, 1, 0, 0, 0]);
    assert_eq!(file[392..408], [64u64.to_le_bytes(), 448u64.to_le_bytes()].concat());
    assert_eq!(blob::read(&file, 384, &second).unwrap(), [2; 64]);
}

#[test]
fn the_malformed_files_that_give_wrong_weights_on_the_hardware_are_refused() {
    let (mut file, _, second) = two_tensors();
    let fault =
        |file: &[u8], offset, ty: &Type| blob::read(file, offset, ty).unwrap_err().to_string();
    assert!(fault(&file, 448, &second).contains("not at the data"));
    assert!(fault(&file, 384, &Type::new(DType::Int8, [64])).contains("not int8"));
    assert!(fault(&file, 64, &second).contains("200 bytes"));
    assert!(fault(&file[..500], 384, &second).contains("past the end"));
    assert!(fault(&file, u64::MAX, &second).contains("past the end"));
    file[400..408].copy_from_slice(&128u64.to_le_bytes());
    assert!(fault(&file, 384, &second).contains("position as 128"));
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_damaged_file_gives_a_whole_tensor_or_an_error(
        damage in prop::collection::vec((384..416usize, any::<u8>()), 0..3),
        length in 440..520usize,
    ) {
        let (mut file, _, second) = two_tensors();
        damage.into_iter().for_each(|(at, byte)| file[at] = byte);
        file.truncate(length);
        if let Ok(numbers) = blob::read_numbers(&file, 384, &second) {
            prop_assert_eq!((numbers.len(), file.len()), (32, 512));
        }
    }
}
