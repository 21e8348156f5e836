//! Opcodes, registers and statuses, as errors print them.

use mlx5_ifc::{Opcode, RegisterId, Status};

#[test]
fn an_input_starts_with_its_opcode() {
    assert_eq!(Opcode::of(&[0x08, 0x0d, 0xff]), Some(Opcode::NOP));
    assert_eq!(Opcode::of(&[0x08]), None);
}

#[test]
fn each_prints_its_name_and_number() {
    let (opcode, register, status) = (Opcode::INIT_HCA, RegisterId::QPTS, Status::BAD_PARAM);
    let expected = "INIT_HCA(0x102) QPTS(0x4002) bad parameter(0x3)";
    assert_eq!(format!("{opcode} {register} {status}"), expected);
    assert_eq!(format!("{opcode:?} {register:?} {status:?}"), expected);
}
