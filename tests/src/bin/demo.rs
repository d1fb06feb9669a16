fn main() {
    slotguard_tests::scenario::play();
}
