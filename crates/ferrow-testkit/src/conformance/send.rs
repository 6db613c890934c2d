use std::io::{Read, Write};

use ferrow_core::{Class, ConnectOptions, Event, Message, MessageRef, Outcome, SendError, Token};

use super::{Fixture, MOST_BOUNDED_BYTES, checks, numbered};

checks![
    messages_of_every_shape_arrive_whole_and_in_order_both_ways,
    each_token_comes_back_once_and_the_counters_agree,
    back_pressure_fills_the_queue_and_loses_nothing,
    urgent_messages_arrive_once_and_in_order_among_large_ones,
    a_message_that_is_too_large_is_refused_and_harms_nothing,
    an_unreliable_connection_is_never_full_and_delivers_only_whole_messages,
    descriptors_pass_or_are_refused,
];

fn messages_of_every_shape_arrive_whole_and_in_order_both_ways(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let sizes = [0, 1, 63, 0, 4095, 4097, 16 << 10, 70_000, 2, (1 << 20) + 1, 300_000, 5];
    let metadata = [0, 0, 7, Message::MAX_METADATA_BYTES, 0];
    let shapes = (0..).zip(sizes.iter().chain(&sizes).zip(metadata.iter().cycle()));
    let mut sent: Vec<_> = shapes
        .map(|(number, (size, extra))| {
            numbered(number, *size).with_metadata(numbered(!number, *extra).payload().clone())
        })
        .collect();
    sent.push(Message::default().with_tag(u64::MAX));

    for (node, connection) in [(test.client, outgoing), (test.server, incoming)] {
        for (index, message) in sent.iter().enumerate() {
            test.stage.until("there is room", |stage| {
                let transport = &mut stage[node].transport;
                let result = match index < sizes.len() {
                    true => transport.send(connection, message.borrowed(), None),
                    false => transport.send_owned(connection, message, None),
                };
                assert!(matches!(result, Ok(()) | Err(SendError::Full)), "{result:?}");
                result.is_ok()
            });
        }
    }
    test.expect(test.server, incoming, &sent);
    test.expect(test.client, outgoing, &sent);
}

fn each_token_comes_back_once_and_the_counters_agree(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    for number in 0..20 {
        test.client()
            .send(outgoing, (&[0; 50]).into(), (number % 2 == 1).then_some(Token(number)))
            .unwrap();
    }
    test.stage.until("the tokens come back", |stage| stage[test.client].completions().len() >= 10);
    let expected: Vec<_> =
        (1..20).step_by(2).map(|number| (Token(number), Outcome::Acknowledged)).collect();
    assert_eq!(test.stage[test.client].completions(), expected);

    test.stage
        .until("the messages arrive", |stage| stage[test.server].received(incoming).len() == 20);
    let (sender, receiver) =
        (test.client().counters(outgoing).unwrap(), test.server().counters(incoming).unwrap());
    assert_eq!((sender.messages_sent, sender.messages_acknowledged), (20, 20));
    assert_eq!(receiver.messages_received, 20);
    assert_eq!((sender.queued_messages, sender.queued_bytes), (0, 0));
    assert!(sender.bytes_sent >= 1000 && receiver.bytes_received >= 1000);
}

fn back_pressure_fills_the_queue_and_loses_nothing(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let (probe, _) = test.connect();
    test.server().set_paused(incoming, true).unwrap();
    let template = numbered(0, 64 << 10);
    let mut sent = Vec::new();
    // The queue is full for good once round trips on another connection have made no room.
    let (mut probes, mut idle_rounds) = (0, 0);
    while idle_rounds < 10 {
        let message = template.clone().with_tag(sent.len() as u64);
        match test.client().send_owned(outgoing, &message, None) {
            Ok(()) => {
                sent.push(message);
                idle_rounds = 0;
                let queued = sent.len() * template.payload().len();
                assert!(queued < MOST_BOUNDED_BYTES, "the queue has no bound");
            }
            Err(error) => {
                assert_eq!(error, SendError::Full);
                (probes, idle_rounds) = (probes + 1, idle_rounds + 1);
                test.client().send(probe, MessageRef::default(), Some(Token(0))).unwrap();
                test.stage.until("the other connection goes on", |stage| {
                    stage[test.client].completions().len() == probes
                });
            }
        }
    }

    assert_eq!(test.client().send_owned(outgoing, &template, None), Err(SendError::Full));
    test.stage[test.client].events.clear();
    test.server().set_paused(incoming, false).unwrap();
    let is_room =
        |event: &Event| matches!(event, Event::Writable { connection } if *connection == outgoing);
    test.stage.until("there is room again", |stage| stage[test.client].events.iter().any(is_room));
    test.send(outgoing, &template);
    sent.push(template);
    test.expect(test.server, incoming, &sent);
}

fn urgent_messages_arrive_once_and_in_order_among_large_ones(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let large: Vec<_> = (0..4).map(|number| numbered(number, 700_001)).collect();
    let sizes = [0, 1, 100, Message::MAX_URGENT_BYTES];
    let urgent: Vec<_> = (4..).zip(sizes).map(|(it, size)| numbered(it, size).urgent()).collect();
    for message in large.iter().zip(&urgent).flat_map(<[_; 2]>::from) {
        test.send_when_room(test.client, outgoing, message);
    }
    // Whatever was delivered twice has come before this.
    let last = numbered(8, 1);
    test.send_when_room(test.client, outgoing, &last);
    test.stage.until("the last message arrives", |stage| {
        stage[test.server].received(incoming).iter().any(|it| it.tag() == last.tag())
    });
    let received = test.stage[test.server].received(incoming);
    let (fast, slow): (Vec<_>, Vec<_>) =
        received.iter().map(|it| it.borrowed()).partition(|it| it.is_urgent);
    assert!(fast.into_iter().eq(urgent.iter().map(Message::borrowed)), "the urgent ones differ");
    assert!(slow.into_iter().eq(large.iter().chain([&last]).map(Message::borrowed)));
}

fn a_message_that_is_too_large_is_refused_and_harms_nothing(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let oversized = Message::default().with_metadata(vec![0; Message::MAX_METADATA_BYTES + 1]);
    let result = test.client().send_owned(outgoing, &oversized, None);
    assert!(matches!(result, Err(SendError::TooLarge { .. })));
    test.send(outgoing, &numbered(1, 10));
    test.expect(test.server, incoming, &[numbered(1, 10)]);
}

fn an_unreliable_connection_is_never_full_and_delivers_only_whole_messages(test: &mut Fixture<'_>) {
    let options = ConnectOptions::default().with_class(Class::Unreliable);
    let (outgoing, incoming) =
        test.stage.connect(test.client, test.server, &test.listening, &options);
    let template = numbered(0, 32 << 10);
    for number in 0..2000 {
        test.client()
            .send_owned(outgoing, &template.clone().with_tag(number), Some(Token(number)))
            .unwrap();
    }
    test.stage
        .until("every send has an outcome", |stage| stage[test.client].completions().len() == 2000);

    let received = test.stage[test.server].received(incoming);
    assert!(received.iter().all(|message| message.payload() == template.payload()));
    for (Token(number), outcome) in test.stage[test.client].completions() {
        let copies = received.iter().filter(|message| message.tag() == number).count();
        match outcome {
            Outcome::Acknowledged => assert_eq!(copies, 1),
            Outcome::NotSent => assert_eq!(copies, 0),
            Outcome::Unknown => assert!(copies <= 1),
        }
    }
}

fn descriptors_pass_or_are_refused(test: &mut Fixture<'_>) {
    let (outgoing, incoming) = test.connect();
    let passes = test.client().peer_info(outgoing).unwrap().passes_descriptors;
    let mut sent = Vec::new();
    for (number, size) in (0..6).zip([0, 10, 500_000].into_iter().cycle()) {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&[number]).unwrap();
        let message = numbered(number.into(), size).with_descriptors(vec![reader.into()]);
        let result = test.client().send_owned(outgoing, &message, None);
        if !passes {
            return assert_eq!(result, Err(SendError::CannotPassDescriptors));
        }
        result.unwrap();
        test.send(outgoing, &numbered(9, 9));
        sent.extend([message, numbered(9, 9)]);
    }
    test.expect(test.server, incoming, &sent);
    for (number, pair) in (0..).zip(test.stage[test.server].received(incoming).chunks(2)) {
        let ([passed], []) = (pair[0].descriptors(), pair[1].descriptors()) else {
            panic!("descriptors went astray")
        };
        let mut content = Vec::new();
        std::fs::File::from(passed.try_clone().unwrap()).take(1).read_to_end(&mut content).unwrap();
        assert_eq!(content, [number]);
    }
}
