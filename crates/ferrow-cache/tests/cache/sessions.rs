use ferrow_cache::{CacheOptions, Error, Key, Missing, Rejection};

use crate::fixture::{Running, create, load, put};

#[test]
fn a_session_goes_with_all_its_caches_and_no_others() {
    let server = Running::new();
    let client = server.local();
    let key = |name| Key::new(name).in_session("sweep");
    assert!(matches!(
        client.create(key("a"), CacheOptions::new()),
        Err(Error::NotFound(Missing::Session(_)))
    ));
    assert_eq!([(); 2].map(|()| client.create_session("sweep").unwrap()), [true, false]);
    let [mut open, ..] = [key("a"), key("b"), Key::new("a")].map(|key| create(&client, key));
    let sessions =
        || Vec::from_iter(client.sessions().unwrap().into_iter().map(|it| (it.name, it.caches)));
    assert_eq!(sessions(), [("default".into(), 1), ("sweep".into(), 2)]);

    assert!(!client.drop_cache(key("c")).unwrap());
    assert_eq!(client.drop_session("sweep").unwrap(), 2);
    assert!(matches!(open.get(0), Err(Error::Dropped(_))));
    assert!(matches!(client.drop_session("sweep"), Err(Error::NotFound(Missing::Session(_)))));
    assert!(matches!(client.drop_cache(key("a")), Err(Error::NotFound(Missing::Session(_)))));
    assert_eq!(client.drop_session("default").unwrap(), 1);
    assert_eq!(sessions(), [("default".into(), 0)]);
}

#[test]
fn a_name_alone_is_enough_until_it_has_two_fingerprints() {
    let server = Running::new();
    let client = server.local();
    let key = |fingerprint| Key::new("train").with_fingerprint(fingerprint);
    put(&create(&client, key("224")), 0..5, 8);
    create(&client, "trainer");
    assert_eq!(client.stat("train").unwrap().rows, 5);

    create(&client, key("256"));
    for error in [client.stat("train").unwrap_err(), client.drop_cache("train").unwrap_err()] {
        assert!(
            matches!(error, Error::Ambiguous { fingerprints, .. } if fingerprints == ["224", "256"])
        );
    }
    assert!(client.drop_cache(key("224")).unwrap());
    assert_eq!(client.stat("train").unwrap().key, key("256"));
}

#[test]
fn of_many_creators_at_once_one_wins_and_all_share_its_cache() {
    let server = Running::spilling(1 << 20);
    let outcomes = std::thread::scope(|scope| {
        let server = &server;
        let race = |id| {
            let (cache, created) = server.local().create("rows", CacheOptions::new()).unwrap();
            put(&cache, id..id + 1, 8);
            created
        };
        std::array::from_fn::<_, 16, _>(|id| scope.spawn(move || race(id as u64)))
            .map(|it| it.join().unwrap())
    });
    assert_eq!(outcomes.iter().filter(|&&created| created).count(), 1);
    assert_eq!(server.local().stat("rows").unwrap().rows, 16);
}

#[test]
fn one_kind_of_cache_is_not_taken_for_the_other() {
    let server = Running::new();
    let client = server.local();
    load(&client, "loaded", 3, b"row").unwrap();
    create(&client, "keyed");
    assert!(matches!(
        client.create("loaded", CacheOptions::new()),
        Err(Error::Rejected { reason: Rejection::WrongKind { .. }, .. })
    ));
    assert!(matches!(
        client.build("keyed", CacheOptions::new()),
        Err(Error::Rejected { reason: Rejection::WrongKind { .. }, .. })
    ));
    assert!(matches!(
        client.open("loaded").unwrap().claim(&[0]),
        Err(Error::Rejected { reason: Rejection::WrongKind { .. }, .. })
    ));
}
