package outside;

import static java.nio.charset.StandardCharsets.ISO_8859_1;

import java.util.ArrayList;
import java.util.List;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.header.Header;
import org.apache.kafka.common.record.TimestampType;

/** A record that can be compared. Each character of its key and value stands for one byte. */
record Entry(String key, String value, long timestamp, TimestampType type, List<Header> headers) {
  Entry(String key, String value, long timestamp, Header... headers) {
    this(key, value, timestamp, TimestampType.CREATE_TIME, List.of(headers));
  }

  static Entry of(ConsumerRecord<byte[], byte[]> record) {
    List<Header> headers = new ArrayList<>();
    record.headers().forEach(headers::add);
    return new Entry(text(record.key()), text(record.value()), record.timestamp(), record.timestampType(), headers);
  }

  ProducerRecord<byte[], byte[]> to(String topic, int partition) {
    return new ProducerRecord<>(topic, partition, timestamp, bytes(key), bytes(value), headers);
  }

  static String text(byte[] bytes) {
    return bytes == null ? null : new String(bytes, ISO_8859_1);
  }

  static byte[] bytes(String text) {
    return text == null ? null : text.getBytes(ISO_8859_1);
  }
}
